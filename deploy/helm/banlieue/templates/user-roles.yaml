apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-view
  labels:
    {{- include "banlieue.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: {{ .Values.rbac.aggregate | quote }}
rules:
  - apiGroups: [banlieue.io]
    resources: [virtualmachines, virtualmachinepools, virtualmachinesets, virtualmachineclaims, virtualmachinesnapshots, virtualmachinerestores, virtualmachinebackups, virtualmachinemigrations, virtualmachinesessions, vmsnapshotschedules, vmvolumes, vmclasses, vmimages, vmquotas]
    verbs: [get, list, watch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "machines") }}
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-edit
  labels:
    {{- include "banlieue.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: {{ .Values.rbac.aggregate | quote }}
rules:
  - apiGroups: [banlieue.io]
    resources: [virtualmachines, virtualmachinepools, virtualmachinesets, virtualmachineclaims, virtualmachinesnapshots, virtualmachinerestores, virtualmachinebackups, virtualmachinemigrations, virtualmachinesessions, vmsnapshotschedules, vmvolumes]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinepools/scale, virtualmachinesets/scale]
    verbs: [get, update, patch]
  - apiGroups: [banlieue.io]
    resources: [vmquotas]
    verbs: [get, list, watch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "machines") }}
    verbs: [get, list, watch]
---
# Classes and images belong to no namespace, so no RoleBinding can give a tenant the right to list them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-catalog
  labels: {{- include "banlieue.labels" . | nindent 4 }}
rules:
  - apiGroups: [banlieue.io]
    resources: [vmclasses, vmimages]
    verbs: [get, list, watch]
{{- with .Values.rbac.catalogGroups }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: banlieue-catalog
  labels: {{- include "banlieue.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: banlieue-catalog}
subjects:
  {{- range . }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ . | quote }}}
  {{- end }}
{{- end }}
