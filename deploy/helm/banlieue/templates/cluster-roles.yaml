{{- define "banlieue.recordRules" }}
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesnapshots, virtualmachinerestores, virtualmachinebackups, vmvolumes]
    verbs: [get, list, watch, patch]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesnapshots/status, virtualmachinerestores/status, virtualmachinebackups/status, vmvolumes/status]
    verbs: [update]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinemigrations]
    verbs: [get, list, watch]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinemigrations/status]
    verbs: [update]
  # For a schedule's backups, and those that a provider finds in a store.
  - apiGroups: [banlieue.io]
    resources: [virtualmachinebackups]
    verbs: [create]
{{- end }}
{{- define "banlieue.locationRules" }}
  - apiGroups: [banlieue.io]
    resources: [vmbackuplocations]
    verbs: [get, list, watch]
  - apiGroups: [banlieue.io]
    resources: [vmbackuplocations/status]
    verbs: [update]
{{- end }}
{{- define "banlieue.sessionRules" }}
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions]
    verbs: [list, watch, delete]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions/status]
    verbs: [update]
{{- end }}
{{- define "banlieue.providerRules" }}
  - apiGroups: [banlieue.io]
    resources: [vmimages, providerclasses]
    verbs: [get, list, watch]
  # An admission policy narrows this to the provider's own row.
  - apiGroups: [banlieue.io]
    resources: [vmimages/status]
    verbs: [get, patch]
  # Its UID tells this cluster from another that a backup was restored into.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # To tell an uninstall from a deletion.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: {{ include "banlieue.crdNames" . }}
    verbs: [get]
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-provider
  labels: {{- include "banlieue.labels" . | nindent 4 }}
rules:
  {{- include "banlieue.providerRules" . }}
{{- range include "banlieue.resources" (list $ "machines") | fromYamlArray }}
---
# For a Provider that serves other namespaces. It gives no right to any Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-shared-provider-{{ trimSuffix "machines" . }}
  labels: {{- include "banlieue.labels" $ | nindent 4 }}
rules:
  - apiGroups: [infrastructure.banlieue.io]
    resources: [{{ . }}]
    verbs: [get, list, watch, patch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [{{ . }}/status]
    verbs: [update]
  {{- include "banlieue.recordRules" $ }}
  {{- include "banlieue.sessionRules" $ }}
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-controller
  labels: {{- include "banlieue.labels" . | nindent 4 }}
rules:
  - apiGroups: [banlieue.io]
    resources: [virtualmachines, virtualmachinepools, virtualmachinesets, virtualmachineclaims, vmclasses, vmimages, providers]
    verbs: [get, list, watch, patch]
  {{- include "banlieue.recordRules" . }}
  {{- include "banlieue.locationRules" . }}
  # A set's volumes. It never deletes one.
  - apiGroups: [banlieue.io]
    resources: [vmvolumes]
    verbs: [create]
  # The VMs of pools and sets, and claims whose time is over.
  - apiGroups: [banlieue.io]
    resources: [virtualmachines]
    verbs: [create, delete]
  - apiGroups: [banlieue.io]
    resources: [virtualmachineclaims]
    verbs: [delete]
  - apiGroups: [banlieue.io]
    resources: [providerclasses, vmquotas]
    verbs: [list, watch]
  - apiGroups: [banlieue.io]
    resources: [vmquotas/status, vmsnapshotschedules/status, virtualmachinesets/status]
    verbs: [update]
  - apiGroups: [banlieue.io]
    resources: [vmsnapshotschedules]
    verbs: [get, list, watch]
  # A migration that has begun is created again if someone has forced it away.
  - apiGroups: [banlieue.io]
    resources: [virtualmachinemigrations]
    verbs: [create, patch]
  # For schedules, clones and backups.
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesnapshots, virtualmachinebackups]
    verbs: [create, delete]
  - apiGroups: [banlieue.io]
    resources: [virtualmachines/status, virtualmachinepools/status, virtualmachineclaims/status, vmimages/status]
    verbs: [patch, update]
  - apiGroups: [banlieue.io]
    resources: [providers/status]
    verbs: [patch]
  # For the machines of VMs whose authors were allowed to adopt, and the finalizer of a Provider that was
  # allowed to be shared.
  - apiGroups: [banlieue.io]
    resources: [providers]
    verbs: [adopt, share]
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "machines") }}
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "clusters" "machinetemplates") }}
    verbs: [get, list, watch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "clusters/status" "machines/status" "machinetemplates/status" "machines/finalizers") }}
    verbs: [update]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, machines]
    verbs: [get, list, watch]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddressclaims]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddresses]
    verbs: [get]
  # To notice when Cluster API is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusters.cluster.x-k8s.io, machines.cluster.x-k8s.io, ipaddressclaims.ipam.cluster.x-k8s.io]
    verbs: [get, list, watch]
  # To notice a provider that has stopped.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch]
  # User data. Giving a rendered Secret a new owner takes the right to delete it.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps, namespaces]
    verbs: [get, list, watch]
  # For the hooks of VMs whose authors were allowed to create Jobs.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create]
  # For the Services that select VMs.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: {{ include "banlieue.crdNames" . }}
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# The operator has neither escalate nor bind, so it holds every right that it grants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-operator
  labels: {{- include "banlieue.labels" . | nindent 4 }}
rules:
  {{- include "banlieue.providerRules" . }}
  - apiGroups: [banlieue.io]
    resources: [providers]
    verbs: [get, list, watch, patch]
  - apiGroups: [banlieue.io]
    resources: [providers/status, providerclasses/status]
    verbs: [patch]
  {{- include "banlieue.sessionRules" . }}
  - apiGroups: [""]
    resources: [services/proxy]
    verbs: [get]
  {{- include "banlieue.recordRules" . }}
  {{- include "banlieue.locationRules" . }}
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "machines") }}
    verbs: [get, list, watch, patch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "machines/status") }}
    verbs: [update]
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  {{- range $group, $resources := dict "" "serviceaccounts, services" "apps" "deployments" "coordination.k8s.io" "leases" "rbac.authorization.k8s.io" "roles, rolebindings, clusterrolebindings" }}
  - apiGroups: [{{ $group | quote }}]
    resources: [{{ $resources }}]
    verbs: [get, list, watch, create, update, patch, delete]
  {{- end }}
  {{- range .Values.operator.additionalRules }}
  - {{ toJson . }}
  {{- end }}
