# Written by `make generate` from the chart. Apply crds/ first.
apiVersion: v1
kind: Namespace
metadata:
  name: banlieue-system
  labels:
    cluster.x-k8s.io/provider: infrastructure-banlieue
    pod-security.kubernetes.io/enforce: restricted
---
# Source: banlieue/templates/imagebuilder.yaml
# It may hold Secrets that cannot be made again, such as the keys for trusted boot.
apiVersion: v1
kind: Namespace
metadata:
  name: banlieue-imagebuild
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
  annotations:
    helm.sh/resource-policy: keep
---
# Source: banlieue/templates/workloads.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: banlieue-controller
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {"app.kubernetes.io/component":"controller","app.kubernetes.io/name":"banlieue"}
---
# Source: banlieue/templates/workloads.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: banlieue-operator
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"banlieue"}
---
# Source: banlieue/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: banlieue-controller
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
---
# Source: banlieue/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: banlieue-operator
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
---
# Source: banlieue/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: banlieue-imagebuilder
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
---
# Source: banlieue/templates/cluster-api.yaml
# Cluster API's manager takes its rights to our kinds from this.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-cluster-api
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
    cluster.x-k8s.io/aggregate-to-manager: "true"
    kubeadm.controlplane.cluster.x-k8s.io/aggregate-to-manager: "true"
rules:
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtclusters, libvirtclustertemplates, libvirtmachines, libvirtmachinetemplates, proxmoxclusters, proxmoxclustertemplates, proxmoxmachines, proxmoxmachinetemplates, vsphereclusters, vsphereclustertemplates, vspheremachines, vspheremachinetemplates]
    verbs: [get, list, watch, create, update, patch, delete]
---
# Source: banlieue/templates/cluster-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-provider
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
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
    resourceNames: ["libvirtclusters.infrastructure.banlieue.io","libvirtclustertemplates.infrastructure.banlieue.io","libvirtmachines.infrastructure.banlieue.io","libvirtmachinetemplates.infrastructure.banlieue.io","providerclasses.banlieue.io","providers.banlieue.io","proxmoxclusters.infrastructure.banlieue.io","proxmoxclustertemplates.infrastructure.banlieue.io","proxmoxmachines.infrastructure.banlieue.io","proxmoxmachinetemplates.infrastructure.banlieue.io","virtualmachinebackups.banlieue.io","virtualmachineclaims.banlieue.io","virtualmachinemigrations.banlieue.io","virtualmachinepools.banlieue.io","virtualmachinerestores.banlieue.io","virtualmachines.banlieue.io","virtualmachinesessions.banlieue.io","virtualmachinesets.banlieue.io","virtualmachinesnapshots.banlieue.io","vmbackuplocations.banlieue.io","vmclasses.banlieue.io","vmimages.banlieue.io","vmquotas.banlieue.io","vmsnapshotschedules.banlieue.io","vmvolumes.banlieue.io","vsphereclusters.infrastructure.banlieue.io","vsphereclustertemplates.infrastructure.banlieue.io","vspheremachines.infrastructure.banlieue.io","vspheremachinetemplates.infrastructure.banlieue.io"]
    verbs: [get]
---
# Source: banlieue/templates/cluster-roles.yaml
# For a Provider that serves other namespaces. It gives no right to any Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-shared-provider-libvirt
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtmachines]
    verbs: [get, list, watch, patch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtmachines/status]
    verbs: [update]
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
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions]
    verbs: [list, watch, delete]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: banlieue/templates/cluster-roles.yaml
# For a Provider that serves other namespaces. It gives no right to any Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-shared-provider-proxmox
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [infrastructure.banlieue.io]
    resources: [proxmoxmachines]
    verbs: [get, list, watch, patch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [proxmoxmachines/status]
    verbs: [update]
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
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions]
    verbs: [list, watch, delete]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: banlieue/templates/cluster-roles.yaml
# For a Provider that serves other namespaces. It gives no right to any Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-shared-provider-vsphere
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [infrastructure.banlieue.io]
    resources: [vspheremachines]
    verbs: [get, list, watch, patch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [vspheremachines/status]
    verbs: [update]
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
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions]
    verbs: [list, watch, delete]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: banlieue/templates/cluster-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-controller
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [banlieue.io]
    resources: [virtualmachines, virtualmachinepools, virtualmachinesets, virtualmachineclaims, vmclasses, vmimages, providers]
    verbs: [get, list, watch, patch]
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
  - apiGroups: [banlieue.io]
    resources: [vmbackuplocations]
    verbs: [get, list, watch]
  - apiGroups: [banlieue.io]
    resources: [vmbackuplocations/status]
    verbs: [update]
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
    resources: [libvirtmachines, proxmoxmachines, vspheremachines]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtclusters, libvirtmachinetemplates, proxmoxclusters, proxmoxmachinetemplates, vsphereclusters, vspheremachinetemplates]
    verbs: [get, list, watch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtclusters/status, libvirtmachines/status, libvirtmachinetemplates/status, libvirtmachines/finalizers, proxmoxclusters/status, proxmoxmachines/status, proxmoxmachinetemplates/status, proxmoxmachines/finalizers, vsphereclusters/status, vspheremachines/status, vspheremachinetemplates/status, vspheremachines/finalizers]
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
    resourceNames: ["libvirtclusters.infrastructure.banlieue.io","libvirtclustertemplates.infrastructure.banlieue.io","libvirtmachines.infrastructure.banlieue.io","libvirtmachinetemplates.infrastructure.banlieue.io","providerclasses.banlieue.io","providers.banlieue.io","proxmoxclusters.infrastructure.banlieue.io","proxmoxclustertemplates.infrastructure.banlieue.io","proxmoxmachines.infrastructure.banlieue.io","proxmoxmachinetemplates.infrastructure.banlieue.io","virtualmachinebackups.banlieue.io","virtualmachineclaims.banlieue.io","virtualmachinemigrations.banlieue.io","virtualmachinepools.banlieue.io","virtualmachinerestores.banlieue.io","virtualmachines.banlieue.io","virtualmachinesessions.banlieue.io","virtualmachinesets.banlieue.io","virtualmachinesnapshots.banlieue.io","vmbackuplocations.banlieue.io","vmclasses.banlieue.io","vmimages.banlieue.io","vmquotas.banlieue.io","vmsnapshotschedules.banlieue.io","vmvolumes.banlieue.io","vsphereclusters.infrastructure.banlieue.io","vsphereclustertemplates.infrastructure.banlieue.io","vspheremachines.infrastructure.banlieue.io","vspheremachinetemplates.infrastructure.banlieue.io"]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: banlieue/templates/cluster-roles.yaml
# The operator has neither escalate nor bind, so it holds every right that it grants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-operator
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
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
    resourceNames: ["libvirtclusters.infrastructure.banlieue.io","libvirtclustertemplates.infrastructure.banlieue.io","libvirtmachines.infrastructure.banlieue.io","libvirtmachinetemplates.infrastructure.banlieue.io","providerclasses.banlieue.io","providers.banlieue.io","proxmoxclusters.infrastructure.banlieue.io","proxmoxclustertemplates.infrastructure.banlieue.io","proxmoxmachines.infrastructure.banlieue.io","proxmoxmachinetemplates.infrastructure.banlieue.io","virtualmachinebackups.banlieue.io","virtualmachineclaims.banlieue.io","virtualmachinemigrations.banlieue.io","virtualmachinepools.banlieue.io","virtualmachinerestores.banlieue.io","virtualmachines.banlieue.io","virtualmachinesessions.banlieue.io","virtualmachinesets.banlieue.io","virtualmachinesnapshots.banlieue.io","vmbackuplocations.banlieue.io","vmclasses.banlieue.io","vmimages.banlieue.io","vmquotas.banlieue.io","vmsnapshotschedules.banlieue.io","vmvolumes.banlieue.io","vsphereclusters.infrastructure.banlieue.io","vsphereclustertemplates.infrastructure.banlieue.io","vspheremachines.infrastructure.banlieue.io","vspheremachinetemplates.infrastructure.banlieue.io"]
    verbs: [get]
  - apiGroups: [banlieue.io]
    resources: [providers]
    verbs: [get, list, watch, patch]
  - apiGroups: [banlieue.io]
    resources: [providers/status, providerclasses/status]
    verbs: [patch]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions]
    verbs: [list, watch, delete]
  - apiGroups: [banlieue.io]
    resources: [virtualmachinesessions/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [services/proxy]
    verbs: [get]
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
  - apiGroups: [banlieue.io]
    resources: [vmbackuplocations]
    verbs: [get, list, watch]
  - apiGroups: [banlieue.io]
    resources: [vmbackuplocations/status]
    verbs: [update]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtmachines, proxmoxmachines, vspheremachines]
    verbs: [get, list, watch, patch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtmachines/status, proxmoxmachines/status, vspheremachines/status]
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
  - apiGroups: [""]
    resources: [serviceaccounts, services]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: ["apps"]
    resources: [deployments]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: ["coordination.k8s.io"]
    resources: [leases]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: ["rbac.authorization.k8s.io"]
    resources: [roles, rolebindings, clusterrolebindings]
    verbs: [get, list, watch, create, update, patch, delete]
---
# Source: banlieue/templates/imagebuilder.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-imagebuilder
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [banlieue.io]
    resources: [vmimages, providerclasses]
    verbs: [list, watch]
  - apiGroups: [banlieue.io]
    resources: [vmimages/status]
    verbs: [patch, update]
  # It can grant a Job only what it holds.
  - apiGroups: [banlieue.io]
    resources: [providers]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, create, patch, delete]
  # To notice when Kairos is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [osartifacts.build.kairos.io]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: banlieue/templates/imagebuilder.yaml
# What every import Job may do. Each also gets a Role for its own Provider.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-import
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [banlieue.io]
    resources: [vmimages]
    verbs: [get]
---
# Source: banlieue/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-view
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [banlieue.io]
    resources: [virtualmachines, virtualmachinepools, virtualmachinesets, virtualmachineclaims, virtualmachinesnapshots, virtualmachinerestores, virtualmachinebackups, virtualmachinemigrations, virtualmachinesessions, vmsnapshotschedules, vmvolumes, vmclasses, vmimages, vmquotas]
    verbs: [get, list, watch]
  - apiGroups: [infrastructure.banlieue.io]
    resources: [libvirtmachines, proxmoxmachines, vspheremachines]
    verbs: [get, list, watch]
---
# Source: banlieue/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-edit
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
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
    resources: [libvirtmachines, proxmoxmachines, vspheremachines]
    verbs: [get, list, watch]
---
# Source: banlieue/templates/user-roles.yaml
# Classes and images belong to no namespace, so no RoleBinding can give a tenant the right to list them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: banlieue-catalog
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [banlieue.io]
    resources: [vmclasses, vmimages]
    verbs: [get, list, watch]
---
# Source: banlieue/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: banlieue-controller
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: banlieue-controller}
subjects:
  - {kind: ServiceAccount, name: banlieue-controller, namespace: banlieue-system}
---
# Source: banlieue/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: banlieue-operator
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: banlieue-operator}
subjects:
  - {kind: ServiceAccount, name: banlieue-operator, namespace: banlieue-system}
---
# Source: banlieue/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: banlieue-imagebuilder
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: banlieue-imagebuilder}
subjects:
  - {kind: ServiceAccount, name: banlieue-imagebuilder, namespace: banlieue-system}
---
# Source: banlieue/templates/imagebuilder.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: banlieue-import
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: banlieue-import}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:banlieue-imagebuild"}
---
# Source: banlieue/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: banlieue-catalog
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: banlieue-catalog}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
# Source: banlieue/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: banlieue-controller
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [banlieue-controller]
    verbs: [get, list, watch, patch, update]
---
# Source: banlieue/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: banlieue-imagebuilder
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [banlieue-imagebuilder]
    verbs: [get, list, watch, patch, update]
---
# Source: banlieue/templates/imagebuilder.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: banlieue-imagebuilder-builds
  namespace: banlieue-imagebuild
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
rules:
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: ["batch"]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: ["build.kairos.io"]
    resources: [osartifacts]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, watch]
---
# Source: banlieue/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: banlieue-controller
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: banlieue-controller}
subjects:
  - {kind: ServiceAccount, name: banlieue-controller, namespace: banlieue-system}
---
# Source: banlieue/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: banlieue-imagebuilder
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: banlieue-imagebuilder}
subjects:
  - {kind: ServiceAccount, name: banlieue-imagebuilder, namespace: banlieue-system}
---
# Source: banlieue/templates/imagebuilder.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: banlieue-imagebuilder-builds
  namespace: banlieue-imagebuild
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: banlieue-imagebuilder-builds}
subjects:
  - {kind: ServiceAccount, name: banlieue-imagebuilder, namespace: banlieue-system}
---
# Source: banlieue/templates/monitoring.yaml
apiVersion: v1
kind: Service
metadata:
  name: banlieue-metrics
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: banlieue
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
---
# Source: banlieue/templates/workloads.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banlieue-controller
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  replicas: 2
  selector:
    matchLabels: {"app.kubernetes.io/component":"controller","app.kubernetes.io/name":"banlieue"}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"controller","app.kubernetes.io/name":"banlieue"}
    spec:
      serviceAccountName: banlieue-controller
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {"app.kubernetes.io/component":"controller","app.kubernetes.io/name":"banlieue"}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: manager
          image: "localhost/banlieue:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"50m","memory":"64Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - controller
            - "--log-level=info"
            - --log-format=text
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 6
---
# Source: banlieue/templates/workloads.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banlieue-operator
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  replicas: 2
  selector:
    matchLabels: {"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"banlieue"}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"banlieue"}
    spec:
      serviceAccountName: banlieue-operator
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"banlieue"}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: manager
          image: "localhost/banlieue:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"10m","memory":"32Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - operator
            - "--log-level=info"
            - --log-format=text
            - "--provider-image=localhost/banlieue:0.1.0"
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 6
---
# Source: banlieue/templates/workloads.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banlieue-imagebuilder
  namespace: banlieue-system
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  replicas: 1
  selector:
    matchLabels: {"app.kubernetes.io/component":"imagebuilder","app.kubernetes.io/name":"banlieue"}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"imagebuilder","app.kubernetes.io/name":"banlieue"}
    spec:
      serviceAccountName: banlieue-imagebuilder
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {"app.kubernetes.io/component":"imagebuilder","app.kubernetes.io/name":"banlieue"}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: manager
          image: "localhost/banlieue:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"10m","memory":"32Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - imagebuilder
            - "--log-level=info"
            - --log-format=text
            - "--build-namespace=banlieue-imagebuild"
            - "--build-importer-image=busybox:1.36"
            - "--provider-image=localhost/banlieue:0.1.0"
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 6
---
# Source: banlieue/templates/provider-classes.yaml
apiVersion: banlieue.io/v1alpha1
kind: ProviderClass
metadata:
  name: "libvirt"
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  backend: libvirt
  image:
    pullPolicy: IfNotPresent
    repository: localhost/banlieue
    tag: 0.1.0
  logging:
    format: text
    level: info
---
# Source: banlieue/templates/provider-classes.yaml
apiVersion: banlieue.io/v1alpha1
kind: ProviderClass
metadata:
  name: "proxmox"
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  backend: proxmox
  image:
    pullPolicy: IfNotPresent
    repository: localhost/banlieue
    tag: 0.1.0
  logging:
    format: text
    level: info
---
# Source: banlieue/templates/provider-classes.yaml
apiVersion: banlieue.io/v1alpha1
kind: ProviderClass
metadata:
  name: "vsphere"
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  backend: vsphere
  image:
    pullPolicy: IfNotPresent
    repository: localhost/banlieue
    tag: 0.1.0
  logging:
    format: text
    level: info
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: adoption.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # Whoever adopts a VM can stop and destroy it, whoever made it. A template counts too, since Cluster API
  # makes machines from it under its own rights.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE]
        resources: [virtualmachines]
      - apiGroups: [infrastructure.banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [libvirtmachines, proxmoxmachines, vspheremachines]
      - apiGroups: [infrastructure.banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE]
        resources: [libvirtmachinetemplates, proxmoxmachinetemplates, vspheremachinetemplates]
  matchConditions:
    - name: adopts
      expression: >-
        has(dyn(object.spec).adopt) || (request.kind.kind.endsWith('Template') && has(dyn(object.spec).template.spec.adoptID))
          || (has(dyn(object.spec).adoptID) && (oldObject == null
          || dyn(oldObject.spec).?adoptID != dyn(object.spec).?adoptID || dyn(oldObject.spec).?providerRef != dyn(object.spec).?providerRef))
  variables:
    - name: spec
      expression: "request.kind.kind.endsWith('Template') ? dyn(object.spec).template.spec : dyn(object.spec)"
    - name: provider
      expression: "string(has(variables.spec.adopt) ? variables.spec.adopt.providerName : variables.spec.?providerRef.?name.orValue(''))"
    - name: home
      expression: >-
        string(has(variables.spec.adopt) ? variables.spec.adopt.?providerNamespace.orValue(request.namespace)
          : variables.spec.?providerRef.?namespace.orValue(request.namespace))
  validations:
    - expression: variables.provider != ''
      message: a machine with adoptID must name its Provider in providerRef
    - expression: >-
        authorizer.group('banlieue.io').resource('providers').namespace(variables.home).name(variables.provider).check('adopt').allowed()
      messageExpression: "'to adopt a VM you need the verb adopt on Provider ' + variables.provider"
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: counted-machines.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A machine is what makes a VM count against its namespace's quotas. A deleted one has to be created
  # again when its VirtualMachine returns, and in between a tenant could make the VirtualMachine vanish.
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.banlieue.io]
        apiVersions: [v1alpha1]
        operations: [DELETE]
        resources: [libvirtmachines, proxmoxmachines, vspheremachines]
  matchConditions:
    - name: has-a-vm-on-a-shared-provider
      expression: >-
        dyn(oldObject.spec).?providerRef.?namespace.hasValue()
          && ['banlieue.io/intent', 'banlieue.io/provider-id'].exists(key, oldObject.metadata.?annotations[?key].hasValue())
    - name: is-not-cluster-apis-or-authorized
      expression: >-
        !['banlieue.io/cluster', 'banlieue.io/destroy', 'banlieue.io/retain', 'clusterctl.cluster.x-k8s.io/delete-for-move']
          .exists(key, oldObject.metadata.?annotations[?key].hasValue())
  validations:
    # The garbage collector has the right too. It is known by its precondition, which kubectl does not send.
    - expression: >-
        has(namespaceObject.metadata.deletionTimestamp)
          || (!has(request.options.preconditions) && authorizer.group('banlieue.io').resource('providers').subresource('status')
            .namespace(dyn(oldObject.spec).providerRef.namespace).name(dyn(oldObject.spec).providerRef.name).check('patch').allowed())
      message: this machine's VM is on a shared Provider; apply its VirtualMachine if that is gone, and delete that
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: deletion-protection.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [DELETE]
        resources: [virtualmachines]
  validations:
    - expression: >-
        !oldObject.spec.?deletionProtection.orValue(false)
          || oldObject.metadata.?annotations[?'clusterctl.cluster.x-k8s.io/delete-for-move'].hasValue()
      messageExpression: "'VirtualMachine ' + oldObject.metadata.name + ' is protected; set spec.deletionProtection to false first'"
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: discovered-images.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # Two hypervisors may each have a template of one name, and applying a VMImage replaces its sources.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [UPDATE]
        resources: [vmimages]
  matchConditions:
    - name: comes-from-another-hypervisor
      expression: >-
        object.metadata.?annotations[?'banlieue.io/discovered-from'].hasValue()
          && object.metadata.?annotations[?'banlieue.io/discovered-from'] != oldObject.metadata.?annotations[?'banlieue.io/discovered-from']
  validations:
    - expression: oldObject.spec.sources.all(source, source in object.spec.sources)
      message: >-
        an image of this name exists, and would lose a source; rename yours, or run banlieue discover again
        with access to this cluster, so that it chooses a free name
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: held-addresses.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A claim that goes with its namespace or its owner frees an address that a VM still has. The garbage
  # collector is known by its precondition, which kubectl does not send.
  matchConstraints:
    resourceRules:
      - apiGroups: [ipam.cluster.x-k8s.io]
        apiVersions: ["*"]
        operations: [DELETE]
        resources: [ipaddressclaims]
  matchConditions:
    - name: is-protected
      expression: >-
        oldObject.metadata.?annotations[?'banlieue.io/protected-by'].hasValue()
          && !oldObject.metadata.?annotations[?'clusterctl.cluster.x-k8s.io/delete-for-move'].hasValue()
  validations:
    - expression: "!has(namespaceObject.metadata.deletionTimestamp) && !has(request.options.preconditions)"
      messageExpression: >-
        oldObject.metadata.name + ' is deleted once the VM of ' + oldObject.metadata.annotations['banlieue.io/protected-by']
          + ' is gone; to free the address sooner, remove the annotation banlieue.io/protected-by'
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hooks.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # The controller creates a hook's Job, which can use any ServiceAccount and Secret of the namespace.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [virtualmachines, virtualmachinepools, virtualmachinesets]
  variables:
    - name: new
      expression: "dyn(object.spec).?template.?spec.orValue(dyn(object.spec)).?hooks.orValue({})"
    - name: old
      expression: "oldObject == null ? dyn({}) : dyn(oldObject.spec).?template.?spec.orValue(dyn(oldObject.spec)).?hooks.orValue({})"
  validations:
    - expression: >-
        ['postCreate', 'preDelete'].all(name, !(name in variables.new) || name in variables.old && variables.new[name] == variables.old[name])
          || authorizer.group('batch').resource('jobs').namespace(request.namespace).check('create').allowed()
      message: to add or change a hook, you must be allowed to create Jobs in the namespace
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: image-rows.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A provider may patch an image's status, but only the row of the Provider whose status it writes.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [UPDATE]
        resources: [vmimages/status]
  matchConditions:
    - name: may-not-replace-the-whole-status
      expression: "!authorizer.requestResource.check('update').allowed()"
  variables:
    - name: before
      expression: oldObject.?status.?perProvider.orValue([])
    - name: after
      expression: object.?status.?perProvider.orValue([])
    - name: touched
      expression: >-
        variables.after.filter(row, !(row in variables.before)) + variables.before.filter(row, !(row in variables.after))
  validations:
    - expression: >-
        size(variables.touched) == 0 || (
          variables.touched.all(row, row.providerName == variables.touched[0].providerName
            && row.providerNamespace == variables.touched[0].providerNamespace)
          && authorizer.group('banlieue.io').resource('providers').subresource('status')
            .namespace(variables.touched[0].providerNamespace).name(variables.touched[0].providerName).check('patch').allowed())
      message: a provider may write only its own row of status.perProvider
      reason: Forbidden
    - expression: >-
        object.?status.?conditions == oldObject.?status.?conditions
          && object.?status.?buildArtifact == oldObject.?status.?buildArtifact
          && object.?status.?observedGeneration == oldObject.?status.?observedGeneration
      message: a provider may write only its own row of status.perProvider
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: named-data.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # Naming a Secret hands it to a guest or an endpoint that the writer controls.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [virtualmachines, virtualmachinepools, virtualmachinesets, providers, vmbackuplocations, vmvolumes]
      - apiGroups: [infrastructure.banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [libvirtmachines, libvirtmachinetemplates, proxmoxmachines, proxmoxmachinetemplates, vspheremachines, vspheremachinetemplates]
  matchConditions:
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
    # A shared provider writes the providerID, and is given a copy in place of the right to the Secret.
    - name: not-a-shared-machine-that-keeps-its-secret
      expression: >-
        oldObject == null || !dyn(oldObject.spec).?providerRef.?namespace.hasValue()
          || dyn(object.spec).?providerRef != dyn(oldObject.spec).?providerRef
          || dyn(object.spec).?userDataSecretRef != dyn(oldObject.spec).?userDataSecretRef
  variables:
    - name: spec
      expression: "request.kind.kind.matches('(Pool|Set|Template)$') ? dyn(object.spec).template.spec : dyn(object.spec)"
    # Where the object has a secretRef or a configMapRef. A machine's userData is plain text.
    - name: source
      expression: >-
        request.kind.group == 'banlieue.io'
          ? variables.spec.?userData.orValue(variables.spec.?connection.?caBundle.orValue({})) : dyn({})
    - name: secrets
      expression: >-
        [variables.source.?secretRef.?name, variables.spec.?userDataSecretRef.?name, variables.spec.?connection.?credentialsRef.?name,
          variables.spec.?s3.?credentialsRef.?name, variables.spec.?encryptionKeyRef.?name]
          .filter(name, name.hasValue()).map(name, string(name.value()))
    - name: keys
      expression: >-
        request.kind.group == 'banlieue.io' ? variables.spec.?sshKeys.orValue([]).map(source, string(source.secretRef.name)) : []
    - name: unreadableSecrets
      expression: >-
        variables.secrets.filter(name, !authorizer.group('').resource('secrets').namespace(request.namespace).name(name).check('get').allowed())
    - name: configMap
      expression: string(variables.source.?configMapRef.?name.orValue(''))
  validations:
    - expression: size(variables.unreadableSecrets) == 0
      messageExpression: "'you must be allowed to get each Secret that the object names: ' + variables.secrets.join(', ')"
      reason: Forbidden
    - expression: >-
        variables.configMap == ''
          || authorizer.group('').resource('configmaps').namespace(request.namespace).name(variables.configMap).check('get').allowed()
      messageExpression: "'you must be allowed to get the ConfigMap that the object names: ' + variables.configMap"
      reason: Forbidden
    # The disks of a clone, or a volume with a source, hold the user data that its original was given, from whichever Secret.
    - expression: >-
        request.kind.group != 'banlieue.io' || !variables.spec.?source.hasValue()
          || authorizer.group('').resource('secrets').namespace(request.namespace).check('get').allowed()
      message: you must be allowed to get the namespace's Secrets, since a clone's disks hold its original's user data
      reason: Forbidden
    - expression: >-
        request.kind.kind != 'Provider' || size(variables.spec.?fencing.orValue([])) == 0
          || authorizer.group('').resource('secrets').namespace(request.namespace).check('get').allowed()
      message: you must be allowed to get the namespace's Secrets, since fencing sends them to the BMCs that you name
      reason: Forbidden
    # One expression may ask the authorizer only twice, so each entry of sshKeys has its own.
    - expression: >-
        size(variables.keys) <= 0
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[0]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[0]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 1
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[1]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[1]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 2
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[2]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[2]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 3
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[3]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[3]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 4
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[4]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[4]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 5
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[5]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[5]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 6
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[6]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[6]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 7
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[7]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[7]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 8
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[8]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[8]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 9
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[9]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[9]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 10
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[10]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[10]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 11
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[11]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[11]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 12
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[12]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[12]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 13
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[13]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[13]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 14
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[14]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[14]"
      reason: Forbidden
    - expression: >-
        size(variables.keys) <= 15
          || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[15]).check('get').allowed()
      messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[15]"
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: pins.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # The roles trust what they have recorded under banlieue.io/: where a VM runs, which VM on the backend
  # it stands for, and whose claim it is. Removing a record is allowed, since kubectl replace does that.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [virtualmachines, virtualmachineclaims]
      - apiGroups: [infrastructure.banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [libvirtmachines, proxmoxmachines, vspheremachines]
  variables:
    # A machine id gives only a VM that an earlier object of the same namespace and name had.
    - name: annotations
      expression: >-
        object.metadata.?annotations.orValue({}).filter(key, key.startsWith('banlieue.io/')
          && !(key in ['banlieue.io/restart', 'banlieue.io/migrate', 'banlieue.io/migrate-to', 'banlieue.io/machine-id'])
          && !(key == 'banlieue.io/force-stop' && request.resource.resource == 'virtualmachines')
          && (oldObject == null || object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key]))
    - name: labels
      expression: >-
        ['banlieue.io/claim', 'banlieue.io/pool', 'banlieue.io/pool-template', 'banlieue.io/pool-image-revision']
          .filter(key, request.resource.resource == 'virtualmachines' && object.metadata.?labels[?key].hasValue()
            && (oldObject == null || object.metadata.?labels[?key] != oldObject.metadata.?labels[?key]))
    - name: writesNoRecord
      expression: size(variables.annotations) == 0 && size(variables.labels) == 0
  validations:
    # A placement may name a Provider in any namespace, so a right in this one is not enough.
    - expression: >-
        variables.writesNoRecord || request.resource.group != 'banlieue.io'
          || authorizer.group('banlieue.io').resource('virtualmachines').subresource('status').check('update').allowed()
      message: >-
        only those who may update VMs' status in all namespaces may write labels and annotations under banlieue.io/, other than
        restart, force-stop, migrate, migrate-to and machine-id; remove them from the manifest
      reason: Forbidden
    # Cluster API may write machines, and copies annotations to them from objects that users write.
    - expression: >-
        variables.writesNoRecord || request.resource.group == 'banlieue.io'
          || authorizer.group(request.resource.group).resource(request.resource.resource).subresource('status')
            .namespace(request.namespace).name(request.name).check('update').allowed()
      message: >-
        only those who may update this machine's status may write annotations under banlieue.io/, other than
        restart and machine-id; remove them from the manifest
      reason: Forbidden
    # The controller restores a VirtualMachine's record from its machine's.
    - expression: >-
        variables.annotations.all(key, !object.metadata.annotations[key].replace('"providerNamespace":"' + request.namespace + '"', '').matches(r'providerNamespace|\\u'))
          || authorizer.group(request.resource.group).resource(request.resource.resource).subresource('status').check('update').allowed()
      message: only those who may update this kind's status in all namespaces may write a record that names a shared Provider
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: protected-data.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # Deleting a namespace deletes every object in it, and would take a protected VM's data from under it.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [DELETE]
        resources: [virtualmachinesnapshots, vmvolumes]
  matchConditions:
    - name: is-protected
      expression: oldObject.metadata.?annotations[?'banlieue.io/protected-by'].hasValue()
  validations:
    - expression: "!has(namespaceObject.metadata.deletionTimestamp)"
      messageExpression: >-
        oldObject.metadata.name + ' belongs to the protected VirtualMachine ' + oldObject.metadata.annotations['banlieue.io/protected-by']
          + '; set its spec.deletionProtection to false first'
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: provider-classes.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [providerclasses]
  variables:
    - name: rules
      expression: object.spec.?additionalRules.orValue([])
  validations:
    - expression: >-
        variables.rules.all(rule, !(rule.?apiGroups.orValue([]) + rule.?resources.orValue([]) + rule.verbs
          + rule.?nonResourceURLs.orValue([])).exists(word, word.contains('*')))
      message: spec.additionalRules cannot have a wildcard; name each group, resource and verb
    - expression: variables.rules.all(rule, !('secrets' in rule.?resources.orValue([])))
      message: spec.additionalRules cannot cover secrets
    - expression: variables.rules.all(rule, !rule.verbs.exists(verb, verb in ['escalate', 'bind', 'impersonate']))
      message: spec.additionalRules cannot grant escalate, bind or impersonate
    - expression: "!object.spec.?workloadNamespace.orValue('').startsWith('kube-')"
      message: spec.workloadNamespace cannot be one of Kubernetes' own namespaces
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: published-images.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # An image shows a snapshot's disk to the whole cluster, with the user data that is on it.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [vmimages]
  variables:
    - name: added
      expression: >-
        object.spec.sources.filter(source, source.kind == 'Snapshot' && (oldObject == null || !(source in oldObject.spec.sources)))
  validations:
    # One expression may ask the authorizer only twice.
    - expression: size(variables.added) <= 1
      message: add one Snapshot source at a time
    - expression: >-
        size(variables.added) != 1
          || authorizer.group('').resource('secrets').namespace(variables.added[0].ref.split('/')[0]).check('get').allowed()
      message: you must be allowed to get the Secrets of the snapshot's namespace, since its disk holds its VM's user data
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: records.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A record names a file or a snapshot on a backend, which a provider will attach, restore or remove.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [virtualmachinesnapshots, virtualmachinerestores, virtualmachinebackups, virtualmachinemigrations, vmvolumes]
  matchConditions:
    - name: writes-a-record
      expression: >-
        object.metadata.?annotations[?'banlieue.io/record'].hasValue()
          && (oldObject == null || object.metadata.?annotations[?'banlieue.io/record'] != oldObject.metadata.?annotations[?'banlieue.io/record'])
  validations:
    - expression: >-
        authorizer.group('banlieue.io').resource(request.resource.resource).subresource('status').namespace(request.namespace).check('update').allowed()
      message: only those who may update this object's status may write the annotation banlieue.io/record; remove it from the manifest
      reason: Forbidden
    - expression: >-
        !object.metadata.annotations['banlieue.io/record'].replace('"providerNamespace":"' + request.namespace + '"', '').matches(r'providerNamespace|\\u')
          || authorizer.group('banlieue.io').resource(request.resource.resource).subresource('status').check('update').allowed()
      message: only those who may update this kind's status in all namespaces may write a record that names a shared Provider
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sessions.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A provider's audit names the user in the spec. Only that user can renew a session, so it ends with
  # that user's right.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [virtualmachinesessions]
  matchConditions:
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
  validations:
    - expression: object.spec.user == request.userInfo.username && (oldObject == null || object.spec.user == oldObject.spec.user)
      message: a session can be created and renewed only by the user that it names
      reason: Forbidden
    - expression: >-
        object.spec.purpose != 'Export' || authorizer.group('').resource('secrets').namespace(request.namespace).check('get').allowed()
      message: you must be allowed to get the namespace's Secrets, since a VM's disks hold its user data
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shared-data.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A disk, a snapshot or a backup that outlives its object on a shared Provider would count against no quota.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [UPDATE, DELETE]
        resources: [vmvolumes, virtualmachinesnapshots, virtualmachinebackups, virtualmachinemigrations, virtualmachinemigrations/status]
  matchConditions:
    # The record is written before the status, and only the roles can write either.
    - name: is-on-a-shared-provider
      expression: >-
        dyn(oldObject).?status.?providerNamespace.orValue(request.namespace) != request.namespace
          || oldObject.metadata.?annotations[?'banlieue.io/record'].orValue('').findAll('"providerNamespace":"[^"]*"')
            .exists(field, field != '"providerNamespace":"' + request.namespace + '"')
    - name: is-not-a-role
      expression: >-
        !authorizer.group('banlieue.io').resource(request.resource.resource).subresource('status').check('update').allowed()
  variables:
    - name: after
      expression: "object == null ? dyn(oldObject) : dyn(object)"
  validations:
    - expression: >-
        oldObject.metadata.?finalizers.orValue([]).all(it, !it.startsWith('banlieue.io/') || it in variables.after.metadata.?finalizers.orValue([]))
          && variables.after.metadata.?annotations[?'banlieue.io/record'] == oldObject.metadata.?annotations[?'banlieue.io/record']
      message: this is on a shared Provider, so it must keep its finalizer and its record; use kubectl apply or patch
      reason: Forbidden
    - expression: >-
        !variables.after.metadata.?annotations[?'clusterctl.cluster.x-k8s.io/delete-for-move'].hasValue()
          || has(namespaceObject.metadata.deletionTimestamp)
      message: only an administrator may move this away from a shared Provider; remove the annotation clusterctl.cluster.x-k8s.io/delete-for-move
      reason: Forbidden
    - expression: >-
        variables.after.spec.?deletionPolicy.orValue('') != 'Retain' || has(namespaceObject.metadata.deletionTimestamp)
          || (object != null && (!has(oldObject.metadata.deletionTimestamp) || object.spec == oldObject.spec))
      message: on a shared Provider a volume is retained by keeping its VMVolume; to destroy the disk, set deletionPolicy to Delete first
      reason: Forbidden
    - expression: >-
        variables.after.?status.?removal == dyn(oldObject).?status.?removal
      message: only the shared Provider and its administrators may say that a migration's spare copy is removed
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shared-machines.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A machine names storages, networks and images in the backend's own terms. On a shared Provider only the
  # controller may choose those, whatever rights a tenant has in its own namespace.
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [libvirtmachines, proxmoxmachines, vspheremachines]
  matchConditions:
    - name: is-on-a-shared-provider
      expression: >-
        dyn(object.spec).?providerRef.?namespace.hasValue()
          || (oldObject != null && dyn(oldObject.spec).?providerRef.?namespace.hasValue())
  variables:
    - name: provider
      expression: "(dyn(object.spec).?providerRef.?namespace.hasValue() ? dyn(object.spec) : dyn(oldObject.spec)).providerRef"
    - name: isTrusted
      expression: >-
        authorizer.group('banlieue.io').resource('providers').subresource('status')
          .namespace(variables.provider.namespace).name(variables.provider.name).check('patch').allowed()
  validations:
    - expression: >-
        variables.isTrusted || (oldObject != null && object.spec == oldObject.spec
          && (object.metadata.?annotations.orValue({}).map(key, key) + oldObject.metadata.?annotations.orValue({}).map(key, key))
            .all(key, !(key.startsWith('banlieue.io/') || key.endsWith('/delete-for-move')) || key == 'banlieue.io/restart'
              || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
          && oldObject.metadata.?finalizers.orValue([])
            .all(it, !it.startsWith('banlieue.io/') || it in object.metadata.?finalizers.orValue([])))
      message: >-
        only the controller may put a machine on a shared Provider, or change its spec, its records or its
        finalizers there; use a VirtualMachine, or a template with classes and no providerRef
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sharing.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # A shared Provider takes other namespaces' VMs and user data, and its pod gets rights in all of them.
  # So the right is checked for the whole cluster, where no Role in a namespace can give it.
  matchConstraints:
    resourceRules:
      - apiGroups: [banlieue.io]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [providers]
  variables:
    - name: before
      expression: "oldObject == null ? dyn({'metadata': {}, 'spec': {}}) : dyn(oldObject)"
    - name: changes
      expression: >-
        dyn(object.spec).?namespaceSelector.orValue({}) != variables.before.spec.?namespaceSelector.orValue({})
          || dyn(object.spec).?replaces.orValue([]) != variables.before.spec.?replaces.orValue([])
          || ('banlieue.io/shared' in object.metadata.?finalizers.orValue([])
            && !('banlieue.io/shared' in variables.before.metadata.?finalizers.orValue([])))
  validations:
    - expression: "!variables.changes || authorizer.group('banlieue.io').resource('providers').check('share').allowed()"
      message: to change namespaceSelector or replaces you need the verb share on providers, from a ClusterRoleBinding
      reason: Forbidden
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: templates.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  failurePolicy: Fail
  # Cluster API rolls machines when their template is swapped, and would not notice an edit. Its
  # topology controller finds out whether to swap by a dry run of the edit.
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.banlieue.io]
        apiVersions: [v1alpha1]
        operations: [UPDATE]
        resources: [libvirtmachinetemplates, libvirtclustertemplates, proxmoxmachinetemplates, proxmoxclustertemplates, vspheremachinetemplates, vsphereclustertemplates]
  matchConditions:
    - name: not-a-topology-dry-run
      expression: "!(request.?dryRun.orValue(false) && object.metadata.?annotations[?'topology.cluster.x-k8s.io/dry-run'].hasValue())"
  validations:
    - expression: dyn(object.spec).template.spec == dyn(oldObject.spec).template.spec
      message: spec.template.spec cannot be changed; create a template under a new name, and refer to that
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: adoption.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: adoption.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: counted-machines.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: counted-machines.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: deletion-protection.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: deletion-protection.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: discovered-images.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: discovered-images.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: held-addresses.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: held-addresses.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hooks.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: hooks.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: image-rows.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: image-rows.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: named-data.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: named-data.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: pins.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: pins.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: protected-data.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: protected-data.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: provider-classes.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: provider-classes.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: published-images.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: published-images.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: records.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: records.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sessions.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: sessions.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shared-data.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: shared-data.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shared-machines.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: shared-machines.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sharing.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: sharing.banlieue.io
  validationActions: [Deny]
---
# Source: banlieue/templates/policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: templates.banlieue.io
  labels:
    app.kubernetes.io/name: banlieue
    app.kubernetes.io/version: "0.1.0"
    cluster.x-k8s.io/provider: infrastructure-banlieue
spec:
  policyName: templates.banlieue.io
  validationActions: [Deny]
