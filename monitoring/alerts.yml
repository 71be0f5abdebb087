groups:
  - name: keylane
    rules:
      - alert: KeylaneQueueFallsBehind
        expr: histogram_quantile(0.99, sum by (job, name, le) (rate(workqueue_queue_duration_seconds_bucket[5m]))) > 100
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Keys of {{ $labels.name }} wait over 100 s for a worker. Raise the concurrency, or spread the resync.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneQueueStopped
        expr: sum by (job, instance, name) (workqueue_depth) > 0 and sum by (job, instance, name) (rate(keylane_runs_total[5m])) == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Keys of {{ $labels.name }} are due on {{ $labels.instance }}, and no run ends there.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneHandlerStuck
        expr: max by (job, name) (workqueue_longest_running_processor_seconds) > 600
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A handler of {{ $labels.name }} has run for over 10 minutes. Set a timeout.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneRunsFail
        expr: >-
          sum by (job, name) (rate(keylane_runs_total{outcome=~"error|retry|overloaded|timeout|panic"}[5m]))
          / sum by (job, name) (rate(keylane_runs_total[5m])) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of the runs of {{ $labels.name }} fail.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneHandlerPanickedOrGaveUp
        expr: sum by (job, name, outcome) (increase(keylane_runs_total{outcome=~"panic|give_up"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A run of {{ $labels.name }} ended in {{ $labels.outcome }}. The log has the key.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneLimitExceeded
        expr: max by (job, name) (keylane_limit_holders - keylane_limit_size) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} has had more holders than slots for 30 minutes. Something else may be starting operations."
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneLimitSaturated
        expr: max by (job, name) (keylane_limit_waiters) > 0
        for: 6h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.name }} has had a line for 6 hours. Look for old holders, or raise the limit."
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneLimitHalted
        expr: max by (job, name) (keylane_limit_failures - keylane_limit_failure_budget) >= 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} has spent its failure budget, and admits nobody until a failed key is released."
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneThrottleStopped
        expr: >-
          sum by (job, instance, name) (keylane_throttle_waiters) > 0
          and sum by (job, instance, name) (rate(keylane_throttle_requests_total{result="passed"}[5m])) == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Requests wait for {{ $labels.name }} on {{ $labels.instance }}, and none has passed for over 30 minutes. Look for a pause.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneThrottleKeepsPausing
        expr: sum by (job, name) (increase(keylane_throttle_pauses_total[10m])) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The backend of {{ $labels.name }} has kept asking for pauses for an hour. Lower the rate, or look for another client.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneBackendAway
        expr: max by (job, name) (keylane_adaptive_outages) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A backend of {{ $labels.name }} has had only probes for 15 minutes.
          runbook: docs/monitoring.md#from-symptom-to-cure

  # The series of keylane-kube's controllers.
  - name: keylane-controllers
    rules:
      - alert: KeylaneControllerNotLive
        expr: max by (job, instance, controller) (keylane_controller_live) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The controller {{ $labels.controller }} on {{ $labels.instance }} has been stuck for over 10 minutes. Its health says why.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneControllerNotReady
        expr: max by (job, instance, controller) (keylane_controller_ready) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The controller {{ $labels.controller }} on {{ $labels.instance }} has not been ready for 10 minutes. Its health says why.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneControllerStalled
        expr: max by (job, instance, controller) (keylane_controller_stalled_seconds) > 300
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Runs that do not end have held every worker of {{ $labels.controller }} on {{ $labels.instance }} for 5 minutes. Set a timeout.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneCacheBehind
        expr: max by (job, instance, controller) (keylane_controller_cache_behind_seconds) > 120
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A cache of {{ $labels.controller }} on {{ $labels.instance }} has been behind for 2 minutes, and runs wait for it.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneObjectsSetAside
        expr: max by (job, instance, controller) (keylane_controller_objects_set_aside) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The controller {{ $labels.controller }} on {{ $labels.instance }} has objects that it cannot use. The log names them.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneRequestsKeepFailing
        expr: max by (job, instance, controller) (keylane_controller_failing_requests) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: A watch or a Lease of {{ $labels.controller }} on {{ $labels.instance }} has been failing for 30 minutes. A namespace may be forbidden, or a kind not installed.
          runbook: docs/monitoring.md#from-symptom-to-cure

  # The series of keylane-kube's replicas.
  - name: keylane-replicas
    rules:
      - alert: KeylaneNoLeader
        expr: sum by (job, name) (leader_election_master_status) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica leads {{ $labels.name }}, so nothing is reconciled. Look for errors on Leases and watches.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneShardsUnowned
        expr: sum by (job, name) (keylane_shards_owned) < 256
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Some shards of {{ $labels.name }} have no owner, or their owner is not scraped.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneLeasesLost
        expr: sum by (job, name, kind) (increase(keylane_lease_losses_total[30m])) > 2
        labels: { severity: warning }
        annotations:
          summary: Replicas keep losing the {{ $labels.kind }} of {{ $labels.name }}, and cancel their work. Look for a slow API server or a starved CPU.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneLeaseRequestsFail
        expr: >-
          sum by (job, instance, name, kind) (rate(keylane_lease_requests_total{result=~"error|timeout"}[5m]))
          / sum by (job, instance, name, kind) (rate(keylane_lease_requests_total[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of the requests of {{ $labels.instance }} for the {{ $labels.kind }} of {{ $labels.name }} fail.
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneClusterLimitExceeded
        expr: max by (job, name) (keylane_cluster_limit_holders) > max by (job, name) (keylane_cluster_limit_size)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} has had more holders than slots for 30 minutes. Something else may be starting operations."
          runbook: docs/monitoring.md#from-symptom-to-cure

      - alert: KeylaneClusterLimitSaturated
        expr: sum by (job, name) (keylane_cluster_limit_waiters) > 0
        for: 6h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.name }} has had a line for 6 hours. Look for old holders, or raise the limit."
          runbook: docs/monitoring.md#from-symptom-to-cure
