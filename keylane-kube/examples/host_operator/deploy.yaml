# Two replicas in one namespace, with no more permissions than they use. Build the example into an
# image, put its name below, and then:
#
#   host_operator --print-crds | kubectl apply --filename -
#   kubectl apply --namespace NAMESPACE --filename deploy.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: host-operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: host-operator}
rules:
  - apiGroups: [keylane.example]
    resources: [hosts]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [keylane.example]
    resources: [hostpools]
    verbs: [list, watch]
  - apiGroups: [keylane.example]
    resources: [hosts/status, hostpools/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: host-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: host-operator}
subjects: [{kind: ServiceAccount, name: host-operator}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: host-operator}
spec:
  replicas: 2
  selector:
    matchLabels: {app: host-operator}
  template:
    metadata:
      labels: {app: host-operator}
    spec:
      serviceAccountName: host-operator
      # Longer than the operator's shutdown timeout.
      terminationGracePeriodSeconds: 30
      containers:
        - name: operator
          image: host-operator
          # The kubelet probes the pod's address, not loopback. Whoever can reach that can also read
          # the objects' names and errors under /explain.
          args: [--in-cluster, --no-demo, --namespace=$(NAMESPACE), "--listen=0.0.0.0:8080"]
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: RUST_LOG, value: info}
          ports: [{name: http, containerPort: 8080}]
          livenessProbe: {httpGet: {path: /healthz, port: http}}
          readinessProbe: {httpGet: {path: /readyz, port: http}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
