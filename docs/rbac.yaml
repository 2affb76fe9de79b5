# All that jupyter-preempt needs in a namespace, and a service account that has it.
#   kubectl -n NAMESPACE apply -f rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: jupyter-preempt
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: jupyter-preempt
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, delete]
  # `delete` is for `preempt evict`.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # Bundles, logs and results are sent through this, as `shell` and `forward` do.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # Their Job owns them, so they are never read or deleted.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  # `update` is only for `storage` in S3. It renews the short-lived key of a job's pods.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, update]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # Only with Kueue: why a job is not admitted yet.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: jupyter-preempt
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: jupyter-preempt
subjects:
  - kind: ServiceAccount
    name: jupyter-preempt
