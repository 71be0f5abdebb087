# Each alert fires on its fault, and none on a controller that is merely busy.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'workqueue_queue_duration_seconds_bucket{job="c",name="hosts",le="100"}', values: 0x30 }
      - { series: 'workqueue_queue_duration_seconds_bucket{job="c",name="hosts",le="1000"}', values: 0+9x30 }
      - { series: 'workqueue_queue_duration_seconds_bucket{job="c",name="hosts",le="+Inf"}', values: 0+9x30 }
    alert_rule_test:
      - alertname: KeylaneQueueFallsBehind
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: warning }
            exp_annotations:
              summary: Keys of hosts wait over 100 s for a worker. Raise the concurrency, or spread the resync.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - name: one stalled member, beside one that works
    interval: 1m
    input_series:
      - { series: 'workqueue_depth{job="c",instance="a",name="hosts"}', values: 5x30 }
      - { series: 'keylane_runs_total{job="c",instance="a",name="hosts",outcome="done"}', values: 7x30 }
      - { series: 'workqueue_depth{job="c",instance="b",name="hosts"}', values: 5x30 }
      - { series: 'keylane_runs_total{job="c",instance="b",name="hosts",outcome="done"}', values: 0+9x30 }
    alert_rule_test:
      - alertname: KeylaneQueueStopped
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: c, instance: a, name: hosts, severity: critical }
            exp_annotations:
              summary: Keys of hosts are due on a, and no run ends there.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - interval: 1m
    input_series:
      - { series: 'workqueue_longest_running_processor_seconds{job="c",name="hosts"}', values: 0+60x15 }
    alert_rule_test:
      - alertname: KeylaneHandlerStuck
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: warning }
            exp_annotations:
              summary: A handler of hosts has run for over 10 minutes. Set a timeout.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - interval: 1m
    input_series:
      - { series: 'keylane_runs_total{job="c",name="hosts",outcome="done"}', values: 0+6x30 }
      - { series: 'keylane_runs_total{job="c",name="hosts",outcome="error"}', values: 0+3x30 }
    alert_rule_test:
      - alertname: KeylaneRunsFail
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: warning }
            exp_annotations:
              summary: Over a quarter of the runs of hosts fail.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - interval: 1m
    input_series:
      - { series: 'keylane_runs_total{job="c",name="hosts",outcome="panic"}', values: 0 0 0 1 1 1 }
    alert_rule_test:
      - alertname: KeylaneHandlerPanickedOrGaveUp
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: warning, outcome: panic }
            exp_annotations:
              summary: A run of hosts ended in panic. The log has the key.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - interval: 1m
    input_series:
      - { series: 'keylane_limit_holders{job="c",name="hosts"}', values: 21x40 }
      - { series: 'keylane_limit_size{job="c",name="hosts"}', values: 20x40 }
    alert_rule_test:
      - alertname: KeylaneLimitExceeded
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: warning }
            exp_annotations:
              summary: hosts has had more holders than slots for 30 minutes. Something else may be starting operations.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - interval: 1m
    input_series:
      - { series: 'keylane_limit_waiters{job="c",name="hosts"}', values: 3x420 }
    alert_rule_test:
      - alertname: KeylaneLimitSaturated
        eval_time: 7h
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: info }
            exp_annotations:
              summary: hosts has had a line for 6 hours. Look for old holders, or raise the limit.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - interval: 1m
    input_series:
      - { series: 'keylane_limit_failures{job="c",name="hosts"}', values: 1x10 2x10 }
      - { series: 'keylane_limit_failure_budget{job="c",name="hosts"}', values: 2x21 }
    alert_rule_test:
      - alertname: KeylaneLimitHalted
        eval_time: 10m
        exp_alerts: []
      - alertname: KeylaneLimitHalted
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: warning }
            exp_annotations:
              summary: hosts has spent its failure budget, and admits nobody until a failed key is released.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - interval: 1m
    input_series:
      - { series: 'workqueue_queue_duration_seconds_bucket{job="c",name="hosts",le="100"}', values: 0+9x420 }
      - { series: 'workqueue_queue_duration_seconds_bucket{job="c",name="hosts",le="+Inf"}', values: 0+9x420 }
      - { series: 'workqueue_depth{job="c",name="hosts"}', values: 5x420 }
      - { series: 'workqueue_longest_running_processor_seconds{job="c",name="hosts"}', values: 30x420 }
      - { series: 'keylane_runs_total{job="c",name="hosts",outcome="done"}', values: 0+9x420 }
      - { series: 'keylane_runs_total{job="c",name="hosts",outcome="error"}', values: 0+1x420 }
      - { series: 'keylane_runs_total{job="c",name="hosts",outcome="panic"}', values: 0x420 }
      - { series: 'keylane_limit_holders{job="c",name="hosts"}', values: 20x420 }
      - { series: 'keylane_limit_size{job="c",name="hosts"}', values: 20x420 }
      - { series: 'keylane_limit_waiters{job="c",name="hosts"}', values: 3x200 0 3x220 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[7h])
        eval_time: 7h
        exp_samples: []

  - name: replicas in trouble
    interval: 1m
    input_series:
      - { series: 'leader_election_master_status{job="c",instance="a",name="hosts"}', values: 1x10 0x420 }
      - { series: 'keylane_shards_owned{job="c",instance="a",name="racks"}', values: 128x430 }
      - { series: 'keylane_shards_owned{job="c",instance="b",name="racks"}', values: 128x10 0x420 }
      - { series: 'keylane_lease_losses_total{job="c",instance="b",name="racks",kind="shards"}', values: 0+1x430 }
      - { series: 'keylane_lease_requests_total{job="c",instance="a",name="racks",kind="shards",result="ok"}', values: 0+100x430 }
      - { series: 'keylane_lease_requests_total{job="c",instance="b",name="racks",kind="shards",result="timeout"}', values: 0+9x430 }
      - { series: 'keylane_cluster_limit_holders{job="c",instance="a",name="slots"}', values: 21x430 }
      - { series: 'keylane_cluster_limit_size{job="c",instance="a",name="slots"}', values: 20x430 }
      - { series: 'keylane_cluster_limit_waiters{job="c",instance="a",name="slots"}', values: 3x430 }
    alert_rule_test:
      - alertname: KeylaneNoLeader
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: c, name: hosts, severity: critical }
            exp_annotations:
              summary: No replica leads hosts, so nothing is reconciled. Look for errors on Leases and watches.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneShardsUnowned
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: c, name: racks, severity: critical }
            exp_annotations:
              summary: Some shards of racks have no owner, or their owner is not scraped.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneLeasesLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: c, name: racks, kind: shards, severity: warning }
            exp_annotations:
              summary: Replicas keep losing the shards of racks, and cancel their work. Look for a slow API server or a starved CPU.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneLeaseRequestsFail
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: c, instance: b, name: racks, kind: shards, severity: warning }
            exp_annotations:
              summary: Over a quarter of the requests of b for the shards of racks fail.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneClusterLimitExceeded
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: c, name: slots, severity: warning }
            exp_annotations:
              summary: slots has had more holders than slots for 30 minutes. Something else may be starting operations.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneClusterLimitSaturated
        eval_time: 7h
        exp_alerts:
          - exp_labels: { job: c, name: slots, severity: info }
            exp_annotations:
              summary: slots has had a line for 6 hours. Look for old holders, or raise the limit.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - name: a failover, lost races and replicas that disagree on a size fire nothing
    interval: 1m
    input_series:
      - { series: 'leader_election_master_status{job="c",instance="a",name="hosts"}', values: 1x10 0x50 }
      - { series: 'leader_election_master_status{job="c",instance="b",name="hosts"}', values: 0x11 1x49 }
      - { series: 'keylane_shards_owned{job="c",instance="a",name="racks"}', values: 128x11 256x49 }
      - { series: 'keylane_shards_owned{job="c",instance="b",name="racks"}', values: 128x10 0x50 }
      - { series: 'keylane_lease_losses_total{job="c",instance="a",name="hosts",kind="term"}', values: 0x10 1x50 }
      - { series: 'keylane_lease_requests_total{job="c",instance="a",name="slots",kind="limit",result="conflict"}', values: 0+9x60 }
      - { series: 'keylane_lease_requests_total{job="c",instance="a",name="slots",kind="limit",result="error"}', values: 0+1x60 }
      - { series: 'keylane_cluster_limit_holders{job="c",instance="a",name="slots"}', values: 30x60 }
      - { series: 'keylane_cluster_limit_size{job="c",instance="a",name="slots"}', values: 20x60 }
      - { series: 'keylane_cluster_limit_size{job="c",instance="b",name="slots"}', values: 30x60 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []

  - name: a throttle that stands still, one that keeps pausing, and a backend that is away
    interval: 1m
    input_series:
      - { series: 'keylane_throttle_waiters{job="c",instance="a",name="writes"}', values: 40x90 }
      - { series: 'keylane_throttle_requests_total{job="c",instance="a",name="writes",result="passed"}', values: 7x90 }
      - { series: 'keylane_throttle_requests_total{job="c",instance="a",name="writes",result="refused"}', values: 0+9x90 }
      - { series: 'keylane_throttle_pauses_total{job="c",instance="a",name="reads"}', values: 0+1x90 }
      - { series: 'keylane_adaptive_outages{job="c",instance="a",name="regions"}', values: 1x90 }
    alert_rule_test:
      - alertname: KeylaneThrottleStopped
        eval_time: 90m
        exp_alerts:
          - exp_labels: { job: c, instance: a, name: writes, severity: warning }
            exp_annotations:
              summary: Requests wait for writes on a, and none has passed for over 30 minutes. Look for a pause.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneThrottleKeepsPausing
        eval_time: 90m
        exp_alerts:
          - exp_labels: { job: c, name: reads, severity: warning }
            exp_annotations:
              summary: The backend of reads has kept asking for pauses for an hour. Lower the rate, or look for another client.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneBackendAway
        eval_time: 90m
        exp_alerts:
          - exp_labels: { job: c, name: regions, severity: warning }
            exp_annotations:
              summary: A backend of regions has had only probes for 15 minutes.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - name: a long line that moves, one 429 and a short outage fire nothing
    interval: 1m
    input_series:
      - { series: 'keylane_throttle_waiters{job="c",instance="a",name="writes"}', values: 9000x120 }
      - { series: 'keylane_throttle_requests_total{job="c",instance="a",name="writes",result="passed"}', values: 0+9x10 90x10 99+9x98 }
      - { series: 'keylane_throttle_pauses_total{job="c",instance="a",name="writes"}', values: 0x10 8x109 }
      - { series: 'keylane_adaptive_outages{job="c",instance="a",name="regions"}', values: 0x10 1x10 0x98 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 2h
        exp_samples: []

  - name: a controller that is stuck in every way
    interval: 1m
    input_series:
      - { series: 'keylane_controller_live{job="c",instance="a",controller="hosts"}', values: 0x60 }
      - { series: 'keylane_controller_ready{job="c",instance="a",controller="hosts"}', values: 0x60 }
      - { series: 'keylane_controller_stalled_seconds{job="c",instance="a",controller="hosts"}', values: 30+60x60 }
      - { series: 'keylane_controller_cache_behind_seconds{job="c",instance="a",controller="hosts"}', values: 0+60x60 }
      - { series: 'keylane_controller_objects_set_aside{job="c",instance="a",controller="hosts"}', values: 2x60 }
      - { series: 'keylane_controller_failing_requests{job="c",instance="a",controller="hosts"}', values: 1x60 }
    alert_rule_test:
      - alertname: KeylaneControllerNotLive
        eval_time: 1h
        exp_alerts:
          - exp_labels: { job: c, instance: a, controller: hosts, severity: critical }
            exp_annotations:
              summary: The controller hosts on a has been stuck for over 10 minutes. Its health says why.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneControllerNotReady
        eval_time: 1h
        exp_alerts:
          - exp_labels: { job: c, instance: a, controller: hosts, severity: warning }
            exp_annotations:
              summary: The controller hosts on a has not been ready for 10 minutes. Its health says why.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneControllerStalled
        eval_time: 1h
        exp_alerts:
          - exp_labels: { job: c, instance: a, controller: hosts, severity: critical }
            exp_annotations:
              summary: Runs that do not end have held every worker of hosts on a for 5 minutes. Set a timeout.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneCacheBehind
        eval_time: 1h
        exp_alerts:
          - exp_labels: { job: c, instance: a, controller: hosts, severity: warning }
            exp_annotations:
              summary: A cache of hosts on a has been behind for 2 minutes, and runs wait for it.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneObjectsSetAside
        eval_time: 1h
        exp_alerts:
          - exp_labels: { job: c, instance: a, controller: hosts, severity: warning }
            exp_annotations:
              summary: The controller hosts on a has objects that it cannot use. The log names them.
              runbook: docs/monitoring.md#from-symptom-to-cure
      - alertname: KeylaneRequestsKeepFailing
        eval_time: 1h
        exp_alerts:
          - exp_labels: { job: c, instance: a, controller: hosts, severity: info }
            exp_annotations:
              summary: A watch or a Lease of hosts on a has been failing for 30 minutes. A namespace may be forbidden, or a kind not installed.
              runbook: docs/monitoring.md#from-symptom-to-cure

  - name: a slow start, slow runs, one relist and a typo that is mended fire nothing
    interval: 1m
    input_series:
      - { series: 'keylane_controller_live{job="c",instance="a",controller="hosts"}', values: 1x60 }
      - { series: 'keylane_controller_ready{job="c",instance="a",controller="hosts"}', values: 0x5 1x55 }
      - { series: 'keylane_controller_stalled_seconds{job="c",instance="a",controller="hosts"}', values: 0x10 30 90 0x47 }
      - { series: 'keylane_controller_cache_behind_seconds{job="c",instance="a",controller="hosts"}', values: 0x10 40 0x48 }
      - { series: 'keylane_controller_objects_set_aside{job="c",instance="a",controller="hosts"}', values: 0x10 1x2 0x47 }
      - { series: 'keylane_controller_failing_requests{job="c",instance="a",controller="hosts"}', values: 0x10 1x2 0x47 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []
