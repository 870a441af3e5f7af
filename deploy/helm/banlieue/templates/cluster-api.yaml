# Cluster API's manager takes its rights to our kinds from this.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-cluster-api
  labels:
    {{- include "banlieue.labels" . | nindent 4 }}
    cluster.x-k8s.io/aggregate-to-manager: "true"
    kubeadm.controlplane.cluster.x-k8s.io/aggregate-to-manager: "true"
rules:
  - apiGroups: [infrastructure.banlieue.io]
    resources: {{ include "banlieue.resources" (list $ "clusters" "clustertemplates" "machines" "machinetemplates") }}
    verbs: [get, list, watch, create, update, patch, delete]
{{- if .Capabilities.APIVersions.Has "clusterctl.cluster.x-k8s.io/v1alpha3/Provider" }}
---
# clusterctl knows only the providers that are in its inventory.
apiVersion: clusterctl.cluster.x-k8s.io/v1alpha3
kind: Provider
metadata:
  name: infrastructure-banlieue
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "banlieue.labels" . | nindent 4 }}
    clusterctl.cluster.x-k8s.io: ""
    clusterctl.cluster.x-k8s.io/core: inventory
providerName: banlieue
type: InfrastructureProvider
version: v{{ trimPrefix "v" .Chart.AppVersion }}
{{- end }}
