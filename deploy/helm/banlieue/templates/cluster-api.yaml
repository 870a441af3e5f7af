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
