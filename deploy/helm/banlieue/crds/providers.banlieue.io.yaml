# Written by `banlieue crdgen`; edit the types in crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/provider: infrastructure-banlieue
  name: providers.banlieue.io
spec:
  group: banlieue.io
  names:
    categories:
    - banlieue-all
    kind: Provider
    plural: providers
    shortNames:
    - prov
    singular: provider
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.providerClassRef.name
      name: Class
      type: string
    - jsonPath: .spec.connection.endpoint
      name: Endpoint
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A libvirt host, Proxmox cluster or vCenter that runs the VMs of its namespace,
          and of those that it selects.
        properties:
          spec:
            description: How to reach the backend, and what it offers.
            properties:
              capabilities:
                description: The storage classes, network classes and features on offer.
                properties:
                  features:
                    description: >-
                      Features on offer, such as `efiSecureBoot`, `vtpm` and `nestedVirtualization`.
                      One that the backend is seen to lack is not advertised.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  networkClasses:
                    description: What the network classes of VMClasses stand for here.
                    items:
                      properties:
                        cidrs:
                          description: >-
                            The network's address ranges, such as `192.0.2.0/24`. Only a VM's address in
                            one of them becomes an endpoint of a Service.
                          items:
                            maxLength: 49
                            type: string
                            x-kubernetes-validations:
                            - message: must be an address range, such as 192.0.2.0/24 or 2001:db8::/64
                              rule: isCIDR(self)
                          maxItems: 16
                          type: array
                        name:
                          description: The name that VMClasses use.
                          maxLength: 253
                          minLength: 1
                          type: string
                        namespaceSelector:
                          description: >-
                            Which of the Provider's tenants may use it. Unset means all of them, and `{}`
                            none.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Requirements that must all hold.
                              items:
                                properties:
                                  key:
                                    description: The label's key.
                                    maxLength: 1024
                                    type: string
                                  operator:
                                    description: How the label is tested.
                                    enum:
                                    - In
                                    - NotIn
                                    - Exists
                                    - DoesNotExist
                                    type: string
                                  values:
                                    description: The values for `In` and `NotIn`.
                                    items:
                                      maxLength: 1024
                                      type: string
                                    maxItems: 256
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                                x-kubernetes-validations:
                                - message: values is needed with In and NotIn, and not allowed with Exists and DoesNotExist
                                  rule: >-
                                    (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                    0)
                              maxItems: 64
                              type: array
                            matchLabels:
                              additionalProperties:
                                maxLength: 1024
                                type: string
                              description: Labels that must all be present with these values.
                              maxProperties: 128
                              type: object
                          type: object
                        perZone:
                          description: Other targets for single vSphere clusters.
                          items:
                            properties:
                              cluster:
                                description: The cluster's name in vCenter.
                                maxLength: 253
                                minLength: 1
                                type: string
                              datacenter:
                                description: The datacenter's name in vCenter.
                                maxLength: 253
                                minLength: 1
                                type: string
                              target:
                                additionalProperties:
                                  maxLength: 1024
                                  type: string
                                description: The target there.
                                maxProperties: 128
                                type: object
                            required:
                            - cluster
                            - datacenter
                            - target
                            type: object
                          maxItems: 64
                          type: array
                          x-kubernetes-list-map-keys:
                          - datacenter
                          - cluster
                          x-kubernetes-list-type: map
                        perZoneSubnet:
                          description: Other subnets for single vSphere clusters.
                          items:
                            properties:
                              cluster:
                                description: The cluster's name in vCenter.
                                maxLength: 253
                                minLength: 1
                                type: string
                              datacenter:
                                description: The datacenter's name in vCenter.
                                maxLength: 253
                                minLength: 1
                                type: string
                              subnet:
                                description: The subnet there.
                                properties:
                                  domain:
                                    description: The DNS search domain, which also completes the guest's FQDN.
                                    maxLength: 253
                                    nullable: true
                                    type: string
                                    x-kubernetes-validations:
                                    - message: must be a DNS domain, such as example.com
                                      rule: self.matches(r'^[A-Za-z0-9_][-A-Za-z0-9_]*(\.[A-Za-z0-9_][-A-Za-z0-9_]*)*\.?$')
                                  gateway:
                                    description: The default router.
                                    maxLength: 45
                                    nullable: true
                                    type: string
                                    x-kubernetes-validations:
                                    - message: must be an IP address with no prefix, such as 192.0.2.10
                                      rule: isIP(self)
                                  nameservers:
                                    description: The DNS servers.
                                    items:
                                      maxLength: 45
                                      type: string
                                      x-kubernetes-validations:
                                      - message: must be an IP address with no prefix, such as 192.0.2.10
                                        rule: isIP(self)
                                    maxItems: 16
                                    type: array
                                type: object
                            required:
                            - cluster
                            - datacenter
                            - subnet
                            type: object
                          maxItems: 64
                          type: array
                          x-kubernetes-list-map-keys:
                          - datacenter
                          - cluster
                          x-kubernetes-list-type: map
                        subnet:
                          description: >-
                            Settings for static addresses on this network, where the VM and its class give
                            none.
                          nullable: true
                          properties:
                            domain:
                              description: The DNS search domain, which also completes the guest's FQDN.
                              maxLength: 253
                              nullable: true
                              type: string
                              x-kubernetes-validations:
                              - message: must be a DNS domain, such as example.com
                                rule: self.matches(r'^[A-Za-z0-9_][-A-Za-z0-9_]*(\.[A-Za-z0-9_][-A-Za-z0-9_]*)*\.?$')
                            gateway:
                              description: The default router.
                              maxLength: 45
                              nullable: true
                              type: string
                              x-kubernetes-validations:
                              - message: must be an IP address with no prefix, such as 192.0.2.10
                                rule: isIP(self)
                            nameservers:
                              description: The DNS servers.
                              items:
                                maxLength: 45
                                type: string
                                x-kubernetes-validations:
                                - message: must be an IP address with no prefix, such as 192.0.2.10
                                  rule: isIP(self)
                              maxItems: 16
                              type: array
                          type: object
                        target:
                          additionalProperties:
                            maxLength: 1024
                            type: string
                          description: "What it stands for. On libvirt: `pool` for storage, and `network`, `bridge` or `direct` for networks, with an optional `vlan` or `portgroup`. On Proxmox: `storage` or `selector`, and `bridge` with an optional `vlan` and `firewall`. On vSphere: `datastore`, `datastoreCluster`, `tagCategory` with `tag`, or `selector`, and `portGroup` or `distributedPortGroup` with an optional `switch`."
                          maxProperties: 128
                          nullable: true
                          type: object
                      required:
                      - name
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  storageClasses:
                    description: What the storage classes of VMClasses stand for here.
                    items:
                      properties:
                        name:
                          description: The name that VMClasses use.
                          maxLength: 253
                          minLength: 1
                          type: string
                        namespaceSelector:
                          description: >-
                            Which of the Provider's tenants may use it. Unset means all of them, and `{}`
                            none.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Requirements that must all hold.
                              items:
                                properties:
                                  key:
                                    description: The label's key.
                                    maxLength: 1024
                                    type: string
                                  operator:
                                    description: How the label is tested.
                                    enum:
                                    - In
                                    - NotIn
                                    - Exists
                                    - DoesNotExist
                                    type: string
                                  values:
                                    description: The values for `In` and `NotIn`.
                                    items:
                                      maxLength: 1024
                                      type: string
                                    maxItems: 256
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                                x-kubernetes-validations:
                                - message: values is needed with In and NotIn, and not allowed with Exists and DoesNotExist
                                  rule: >-
                                    (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                    0)
                              maxItems: 64
                              type: array
                            matchLabels:
                              additionalProperties:
                                maxLength: 1024
                                type: string
                              description: Labels that must all be present with these values.
                              maxProperties: 128
                              type: object
                          type: object
                        perZone:
                          description: Other targets for single vSphere clusters.
                          items:
                            properties:
                              cluster:
                                description: The cluster's name in vCenter.
                                maxLength: 253
                                minLength: 1
                                type: string
                              datacenter:
                                description: The datacenter's name in vCenter.
                                maxLength: 253
                                minLength: 1
                                type: string
                              target:
                                additionalProperties:
                                  maxLength: 1024
                                  type: string
                                description: The target there.
                                maxProperties: 128
                                type: object
                            required:
                            - cluster
                            - datacenter
                            - target
                            type: object
                          maxItems: 64
                          type: array
                          x-kubernetes-list-map-keys:
                          - datacenter
                          - cluster
                          x-kubernetes-list-type: map
                        target:
                          additionalProperties:
                            maxLength: 1024
                            type: string
                          description: "What it stands for. On libvirt: `pool` for storage, and `network`, `bridge` or `direct` for networks, with an optional `vlan` or `portgroup`. On Proxmox: `storage` or `selector`, and `bridge` with an optional `vlan` and `firewall`. On vSphere: `datastore`, `datastoreCluster`, `tagCategory` with `tag`, or `selector`, and `portGroup` or `distributedPortGroup` with an optional `switch`."
                          maxProperties: 128
                          nullable: true
                          type: object
                      required:
                      - name
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                type: object
              connection:
                description: Where the backend is, and how to log in.
                properties:
                  caBundle:
                    description: The CAs that sign the endpoint's certificate. By default, the system's.
                    nullable: true
                    properties:
                      configMapRef:
                        description: A ConfigMap in the Provider's namespace. The default key is `ca.crt`.
                        nullable: true
                        properties:
                          key:
                            description: The key to read, if not the default.
                            maxLength: 253
                            minLength: 1
                            nullable: true
                            type: string
                          name:
                            description: The object's name.
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                              rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                        required:
                        - name
                        type: object
                      inline:
                        description: The certificates, as PEM.
                        maxLength: 524288
                        nullable: true
                        type: string
                      secretRef:
                        description: A Secret in the Provider's namespace. The default key is `ca.crt`.
                        nullable: true
                        properties:
                          key:
                            description: The key to read, if not the default.
                            maxLength: 253
                            minLength: 1
                            nullable: true
                            type: string
                          name:
                            description: The object's name.
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                              rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                        required:
                        - name
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of inline, configMapRef and secretRef
                      rule: "[has(self.inline), has(self.configMapRef), has(self.secretRef)].exists_one(given, given)"
                  credentialsRef:
                    description: >-
                      The Secret in the Provider's namespace to log in with, where the endpoint needs
                      one.
                    nullable: true
                    properties:
                      name:
                        description: The object's name.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                          rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                    required:
                    - name
                    type: object
                  endpoint:
                    description: The backend's URL, such as `qemu+ssh://USER@HOST/system`.
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: >-
                        must be a URL with no password or fragment, such as https://HOST:8006,
                        qemu+ssh://USER@HOST/system, qemu+tls://HOST/system or qemu:///system
                      rule: >-
                        self.matches(r'^(qemu(\+unix)?:///[^\s#]+|((https|qemu|qemu\+tcp|qemu\+tls)://|qemu\+ssh://([-A-Za-z0-9._]+@)?)([-A-Za-z0-9._]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?([/?][^\s#]*)?)$')
                  insecureSkipTLSVerify:
                    description: Accepts any certificate from Proxmox or vSphere. libvirt's is always checked.
                    type: boolean
                required:
                - endpoint
                type: object
              failureDomainLabels:
                description: More labels for single failure domains.
                items:
                  properties:
                    labels:
                      additionalProperties:
                        maxLength: 1024
                        type: string
                      description: The labels to add, such as `rack` or `zone`.
                      maxProperties: 128
                      type: object
                      x-kubernetes-validations:
                      - message: the label name is always the failure domain's own; use another key
                        rule: "!('name' in self)"
                    name:
                      description: The failure domain's name.
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - labels
                  - name
                  type: object
                maxItems: 1024
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              failureDomainNameOverrides:
                description: Names for vSphere failure domains, in place of the generated ones.
                items:
                  properties:
                    cluster:
                      description: The cluster's name in vCenter.
                      maxLength: 253
                      minLength: 1
                      type: string
                    datacenter:
                      description: The datacenter's name in vCenter.
                      maxLength: 253
                      minLength: 1
                      type: string
                    name:
                      description: The failure domain's name.
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - cluster
                  - datacenter
                  - name
                  type: object
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - datacenter
                - cluster
                x-kubernetes-list-type: map
              fencing:
                description: >-
                  Hosts to power off through their BMC when they stop answering. Each then counts
                  as fenced. You need the right to get the namespace's Secrets.
                items:
                  properties:
                    afterSeconds:
                      description: >-
                        How long the host must have been silent before it is powered off. Unset means
                        60.
                      format: int32
                      maximum: 86400.0
                      minimum: 5.0
                      nullable: true
                      type: integer
                    failureDomain:
                      description: A libvirt host or a Proxmox node, by the name of its failure domain.
                      maxLength: 253
                      minLength: 1
                      type: string
                    redfish:
                      description: >-
                        The host's BMC. The endpoint is `https://BMC`, or
                        `https://BMC/redfish/v1/Systems/ID` if that has several systems. The Secret has the keys `username` and
                        `password`.
                      properties:
                        caBundle:
                          description: The CAs that sign the endpoint's certificate. By default, the system's.
                          nullable: true
                          properties:
                            configMapRef:
                              description: A ConfigMap in the Provider's namespace. The default key is `ca.crt`.
                              nullable: true
                              properties:
                                key:
                                  description: The key to read, if not the default.
                                  maxLength: 253
                                  minLength: 1
                                  nullable: true
                                  type: string
                                name:
                                  description: The object's name.
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations:
                                  - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                                    rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                              required:
                              - name
                              type: object
                            inline:
                              description: The certificates, as PEM.
                              maxLength: 524288
                              nullable: true
                              type: string
                            secretRef:
                              description: A Secret in the Provider's namespace. The default key is `ca.crt`.
                              nullable: true
                              properties:
                                key:
                                  description: The key to read, if not the default.
                                  maxLength: 253
                                  minLength: 1
                                  nullable: true
                                  type: string
                                name:
                                  description: The object's name.
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations:
                                  - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                                    rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                              required:
                              - name
                              type: object
                          type: object
                          x-kubernetes-validations:
                          - message: set exactly one of inline, configMapRef and secretRef
                            rule: "[has(self.inline), has(self.configMapRef), has(self.secretRef)].exists_one(given, given)"
                        credentialsRef:
                          description: >-
                            The Secret in the Provider's namespace to log in with, where the endpoint needs
                            one.
                          nullable: true
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                                rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                          required:
                          - name
                          type: object
                        endpoint:
                          description: The backend's URL, such as `qemu+ssh://USER@HOST/system`.
                          maxLength: 1024
                          type: string
                          x-kubernetes-validations:
                          - message: >-
                              must be a URL with no password or fragment, such as https://HOST:8006,
                              qemu+ssh://USER@HOST/system, qemu+tls://HOST/system or qemu:///system
                            rule: >-
                              self.matches(r'^(qemu(\+unix)?:///[^\s#]+|((https|qemu|qemu\+tcp|qemu\+tls)://|qemu\+ssh://([-A-Za-z0-9._]+@)?)([-A-Za-z0-9._]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?([/?][^\s#]*)?)$')
                        insecureSkipTLSVerify:
                          description: Accepts any certificate from Proxmox or vSphere. libvirt's is always checked.
                          type: boolean
                      required:
                      - endpoint
                      type: object
                      x-kubernetes-validations:
                      - message: needs an https endpoint and a credentialsRef
                        rule: self.endpoint.startsWith('https://') && has(self.credentialsRef)
                  required:
                  - failureDomain
                  - redfish
                  type: object
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - failureDomain
                x-kubernetes-list-type: map
              libvirt:
                description: Settings for a libvirt host.
                properties:
                  cpuFeatures:
                    description: Features to add to that model or to take from it, such as `+aes` and `-hle`.
                    items:
                      maxLength: 63
                      pattern: ^[-+][-a-z0-9_.]+$
                      type: string
                    maxItems: 256
                    type: array
                  cpuModel:
                    description: >-
                      The CPU model for new VMs whose class names none. A running VM migrates only to
                      hosts that have all its CPU's features. Unset means `host-model`.
                    maxLength: 63
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a CPU model's name, such as host or x86-64-v3
                      rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                  domainType:
                    description: >-
                      How new VMs run. Unset means `kvm` if the host offers it. `qemu` forces
                      emulation, for nested hosts whose KVM does not work.
                    enum:
                    - kvm
                    - qemu
                    - null
                    nullable: true
                    type: string
                  filePool:
                    description: >-
                      The pool for images and seeds where a storage class is on Ceph, LVM or ZFS. It
                      must hold files. Unset means `default`.
                    maxLength: 253
                    minLength: 1
                    nullable: true
                    type: string
                  machineType:
                    description: >-
                      QEMU's machine type for new VMs, such as `pc-q35-7.2`. A VM migrates only to
                      hosts that have its type. Unset means the host's newest `q35`, or `virt` on arm64.
                    maxLength: 63
                    minLength: 1
                    nullable: true
                    type: string
                  migrationMiBps:
                    description: The most MiB a second for each VM that leaves this host. By default, no limit.
                    format: int32
                    maximum: 2147483647
                    minimum: 1.0
                    nullable: true
                    type: integer
                  migrationTransport:
                    description: >-
                      How QEMU sends a migrating VM's memory and disks. `Plain` is unencrypted, and
                      both hosts must allow it. Unset means `TLS`, but `Plain` for a `qemu+tcp` endpoint.
                    enum:
                    - TLS
                    - Plain
                    - null
                    nullable: true
                    type: string
                  migrationURI:
                    description: >-
                      The URI by which other hosts' libvirtd reaches this one, to move a VM here. By
                      default, the endpoint.
                    maxLength: 512
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a URI with no parameters, such as qemu+tls://HOST/system
                      rule: >-
                        self.matches(r'^qemu(\+tcp|\+tls|\+ssh)?://([A-Za-z0-9_][-A-Za-z0-9._]*@)?([A-Za-z0-9_][-A-Za-z0-9._]*|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?/system$')
                  windowsDriversISO:
                    description: "An ISO that each new Windows VM gets as a further CD, such as `virtio-win.iso`: a volume's path, or its name in `filePool` or in the VM's pool."
                    maxLength: 1024
                    minLength: 1
                    nullable: true
                    type: string
                type: object
              maintenance:
                description: Failure domains that take no new VMs.
                items:
                  properties:
                    failureDomain:
                      description: The failure domain's name.
                      maxLength: 253
                      minLength: 1
                      type: string
                    mode:
                      description: "`Cordon` keeps new VMs away, and leaves those that are there. `Drain` also moves those away, as their `migrationPolicy` allows. `OutOfService` is your word that its hosts are off: it cordons, deletions there finish without them, and highly available VMs fail over. Unset means `Cordon`."
                      enum:
                      - Cordon
                      - Drain
                      - OutOfService
                      type: string
                  required:
                  - failureDomain
                  type: object
                maxItems: 1024
                type: array
                x-kubernetes-list-map-keys:
                - failureDomain
                x-kubernetes-list-type: map
              maxInFlight:
                description: >-
                  How many VMs are made, destroyed or switched at once in each failure domain.
                  Unset means 4 on Proxmox, and 8 elsewhere.
                format: int32
                maximum: 32.0
                minimum: 1.0
                nullable: true
                type: integer
              maxMoves:
                description: >-
                  How many VMs may be on their way out of each failure domain at once. Unset
                  means 2.
                format: int32
                maximum: 8.0
                minimum: 1.0
                nullable: true
                type: integer
              namespaceSelector:
                description: >-
                  The other namespaces that it serves. Unset or `{}` serves none. A namespace
                  with a Provider of its own uses only its own. You need the verb `share` on
                  Providers, in the whole cluster.
                nullable: true
                properties:
                  matchExpressions:
                    description: Requirements that must all hold.
                    items:
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 1024
                          type: string
                        operator:
                          description: How the label is tested.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for `In` and `NotIn`.
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 256
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: values is needed with In and NotIn, and not allowed with Exists and DoesNotExist
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 1024
                      type: string
                    description: Labels that must all be present with these values.
                    maxProperties: 128
                    type: object
                type: object
              paused:
                description: While true, nothing is done on the backend and no VM is placed there.
                type: boolean
              providerClassRef:
                description: >-
                  The ProviderClass. The names `libvirt`, `proxmox` and `vsphere` work without
                  one. It cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                      rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: cannot be changed; make another Provider
                  rule: self == oldSelf
              proxmox:
                description: Settings for a Proxmox VE cluster.
                properties:
                  balloonFloorPercent:
                    description: >-
                      Gives new VMs a balloon, which may shrink them to this share of their memory.
                      Unset means no balloon.
                    format: int32
                    maximum: 100.0
                    minimum: 10.0
                    nullable: true
                    type: integer
                  cloneMode:
                    description: "`auto`, the default, links a clone to its template where both are on one storage that allows it and from which the clone can migrate, and otherwise copies it in full."
                    enum:
                    - auto
                    - linked
                    - full
                    type: string
                  fallbackEndpoints:
                    description: >-
                      Other nodes' URLs, for when the endpoint fails. By default, the addresses that
                      the cluster reports, on the endpoint's port.
                    items:
                      maxLength: 512
                      type: string
                      x-kubernetes-validations:
                      - message: must be a URL such as https://HOST:8006
                        rule: >-
                          self.matches(r'^https://([-A-Za-z0-9._]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[^\s#?]*)?$')
                    maxItems: 32
                    type: array
                  keepFailedVMs:
                    description: >-
                      Leaves a VM that failed to build as it is, for diagnosis, in place of trying
                      the failed step again.
                    type: boolean
                  pool:
                    description: The resource pool for new VMs whose machine names none. It must exist.
                    maxLength: 255
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a resource pool's name, such as apps or team/apps
                      rule: self.matches(r'^[-A-Za-z0-9_.]+(/[-A-Za-z0-9_.]+){0,2}$')
                  startOnBoot:
                    description: Makes a node start new VMs when it boots, without waiting for the provider.
                    type: boolean
                  vmidRange:
                    description: The VMIDs that new VMs may take. Unset means 1000 to 99999.
                    nullable: true
                    properties:
                      end:
                        description: The highest VMID.
                        format: int32
                        maximum: 999999999.0
                        minimum: 100.0
                        type: integer
                      start:
                        description: The lowest VMID.
                        format: int32
                        maximum: 999999999.0
                        minimum: 100.0
                        type: integer
                    required:
                    - end
                    - start
                    type: object
                    x-kubernetes-validations:
                    - message: start must not be above end
                      rule: self.start <= self.end
                type: object
              replaces:
                description: >-
                  Tenants' own Providers for the same hosts, whose VMs and volumes this one takes
                  over without a restart. You need the verb `share`.
                items:
                  properties:
                    name:
                      description: Its name.
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                        rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                    namespace:
                      description: The Provider's namespace.
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                        rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                  required:
                  - name
                  - namespace
                  type: object
                maxItems: 1024
                type: array
              scheduling:
                description: Overcommit, reserves and weights.
                properties:
                  cpuOvercommitRatio:
                    description: How many virtual CPUs may share a logical one. Unset means 4.
                    format: int32
                    maximum: 64.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  memoryOvercommitPercent:
                    description: >-
                      How much memory may be given out, in percent of what there is after the
                      reserve. Unset means 100.
                    format: int32
                    maximum: 1000.0
                    minimum: 100.0
                    nullable: true
                    type: integer
                  memoryReserveMiB:
                    description: >-
                      The memory in MiB that each failure domain keeps for itself. Unset means a
                      sixteenth of its memory, but at least 1024 and at most a quarter.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    nullable: true
                    type: integer
                  rebalance:
                    description: >-
                      If set, running VMs migrate by themselves to even out the failure domains, and
                      to restore their preferred spread. Both ends' Providers must set it.
                    nullable: true
                    properties:
                      thresholdPercent:
                        description: >-
                          A VM migrates if its target would then have this much more of its memory left
                          than its present place has, in percent of each one's memory. Unset means 20.
                        format: int32
                        maximum: 100.0
                        minimum: 5.0
                        nullable: true
                        type: integer
                    type: object
                  storageOvercommitRatio:
                    description: >-
                      How many GiB of disks may share one GiB of storage. Raise it only for thin
                      disks. Unset means 1.
                    format: int32
                    maximum: 64.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  storageReservePercent:
                    description: >-
                      The part of each storage that is kept free, in percent. No VM, growth or volume
                      is accepted that would take it above the rest. Unset means 10.
                    format: int32
                    maximum: 50.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  weights:
                    description: What counts in the choice among failure domains that fit.
                    properties:
                      cpu:
                        description: The share of virtual CPUs that is left. Unset means 50.
                        format: int32
                        maximum: 10000.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      guestCount:
                        description: Having few guests. Unset means 30.
                        format: int32
                        maximum: 10000.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      memory:
                        description: The share of memory that is given to no VM. Unset means 100.
                        format: int32
                        maximum: 10000.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      preferences:
                        description: >-
                          What each broken preference of anti-affinity or spread costs. Unset means as
                          much as the other weights together, so that preferences come first.
                        format: int32
                        maximum: 10000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      storage:
                        description: The share of storage that is left. Unset means 50.
                        format: int32
                        maximum: 10000.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                    type: object
                type: object
              shutdownTimeoutSeconds:
                description: How long a guest may take to shut down before its power is cut. Unset means 120.
                format: int32
                maximum: 86400.0
                minimum: 0.0
                nullable: true
                type: integer
              useContentLibrary:
                description: Imports images through a vSphere Content Library.
                type: boolean
            required:
            - connection
            - providerClassRef
            type: object
          status:
            default: {}
            description: What was found on the backend.
            nullable: true
            properties:
              abandonedVMs:
                description: >-
                  VMs that were deleted while their failure domain was fenced. Each is destroyed
                  as soon as it can be reached, unless you remove its entry.
                items:
                  properties:
                    id:
                      description: The id in its mark.
                      maxLength: 64
                      type: string
                    machine:
                      description: Its machine, without user data, as JSON in zstd and base64.
                      maxLength: 32768
                      type: string
                    message:
                      description: Why it is not destroyed yet.
                      maxLength: 512
                      type: string
                    name:
                      description: Its machine's name, as `NAMESPACE/NAME` for a tenant's.
                      maxLength: 317
                      type: string
                  required:
                  - id
                  - machine
                  - name
                  type: object
                maxItems: 256
                type: array
              conditions:
                description: "`Ready`, `ProviderReachable` and `Paused` from the provider, `WorkloadReady` from the operator, and `HostsUnique` from the controller while it is false."
                items:
                  properties:
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and the remedy, for people.
                      maxLength: 4096
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that was judged.
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      description: The cause, as one word for programs.
                      maxLength: 1024
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: What the condition is about.
                      maxLength: 1024
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              drains:
                description: How far each `Drain` in `spec.maintenance` is. Written by the controller.
                items:
                  properties:
                    failureDomain:
                      description: The failure domain.
                      maxLength: 1024
                      type: string
                    moving:
                      description: How many of them are on their way.
                      format: int32
                      maximum: 2147483647
                      minimum: 0.0
                      type: integer
                    remaining:
                      description: >-
                        How many VirtualMachines and Cluster API machines are still there, of all
                        namespaces. The drain is done at 0.
                      format: int32
                      maximum: 2147483647
                      minimum: 0.0
                      type: integer
                    stuck:
                      description: Those that cannot go, up to 64.
                      items:
                        properties:
                          message:
                            description: Why it cannot go.
                            maxLength: 1024
                            type: string
                          name:
                            description: The VirtualMachine's name, as `NAMESPACE/NAME` for a tenant's.
                            maxLength: 1024
                            type: string
                        required:
                        - message
                        - name
                        type: object
                      maxItems: 64
                      type: array
                  required:
                  - failureDomain
                  - moving
                  - remaining
                  type: object
                maxItems: 1024
                type: array
              failureDomains:
                description: The places where VMs can run. They stay listed while the backend is unreachable.
                items:
                  properties:
                    attributes:
                      description: What can be used there.
                      properties:
                        architectures:
                          description: The guest architectures that run there. None listed means any.
                          items:
                            enum:
                            - amd64
                            - arm64
                            type: string
                          maxItems: 256
                          type: array
                        availableNetworkClasses:
                          description: The Provider's network classes that work there.
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 256
                          type: array
                        availableStorageClasses:
                          description: The Provider's storage classes that work there.
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 256
                          type: array
                        capacity:
                          description: >-
                            How much it holds, where the backend says. Use is republished when it has
                            changed by 2% of the whole.
                          nullable: true
                          properties:
                            cpus:
                              description: The logical CPUs.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            markedCPUs:
                              description: >-
                                The part of `otherCPUs` that is of VMs with a mark of banlieue's, such as
                                another Provider's for this host.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            markedMemoryMiB:
                              description: The memory of those VMs, in MiB.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            maxActiveCPUsPerVM:
                              description: The most CPUs that one VM may have, not counting those.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            maxCPUsPerVM:
                              description: >-
                                The most CPUs that one VM may have, counting those that it can be given while
                                it runs.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            memoryAvailableMiB:
                              description: >-
                                The memory that is not given to other guests, running or not. The controller
                                takes off the VMs that it has placed, so they are left out here.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            memoryMiB:
                              description: The memory in MiB.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            memoryOvercommittedMiB:
                              description: >-
                                The memory that those guests are given beyond what there is. Above 0 only when
                                `memoryAvailableMiB` is 0.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            memoryOverheadMiBPerVM:
                              description: What the hypervisor needs for each VM on top of the VM's own memory.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            otherCPUs:
                              description: The virtual CPUs of the other guests.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            otherVMs:
                              description: How many of those guests there are.
                              format: int32
                              maximum: 2147483647
                              minimum: 0.0
                              nullable: true
                              type: integer
                            storage:
                              description: The space behind each storage class.
                              items:
                                properties:
                                  freeGiB:
                                    description: What is free of it.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  madeGiB:
                                    description: >-
                                      The full size of the disks of this class and failure domain that had been made
                                      for placed VMs when `freeGiB` was read. The controller takes the rest off
                                      `freeGiB`.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  name:
                                    description: >-
                                      The backend's name for the space. Classes with the same name here draw on it
                                      together.
                                    maxLength: 253
                                    nullable: true
                                    type: string
                                  shared:
                                    description: Whether other failure domains use the same space.
                                    type: boolean
                                  storageClass:
                                    description: The storage class.
                                    maxLength: 253
                                    type: string
                                  totalGiB:
                                    description: The size in GiB.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                required:
                                - freeGiB
                                - storageClass
                                - totalGiB
                                type: object
                              maxItems: 64
                              type: array
                              x-kubernetes-list-map-keys:
                              - storageClass
                              x-kubernetes-list-type: map
                          type: object
                        features:
                          description: The Provider's features that work there.
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 256
                          type: array
                        firmware:
                          description: The firmware that is installed there. None listed means any.
                          items:
                            enum:
                            - bios
                            - efi
                            - efi-secure
                            type: string
                          maxItems: 256
                          type: array
                        hostID:
                          description: >-
                            The same for two failure domains that are one host, or one vSphere cluster,
                            whichever Providers have them.
                          maxLength: 1024
                          nullable: true
                          type: string
                        raw:
                          additionalProperties:
                            maxLength: 1024
                            type: string
                          description: Facts in the backend's own terms.
                          maxProperties: 128
                          type: object
                        securityGroups:
                          description: The security groups that its firewall has.
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 1024
                          type: array
                        sharedStorage:
                          description: The storage classes whose storage the hosts of other Providers have too.
                          items:
                            properties:
                              path:
                                description: Where the host has it.
                                maxLength: 4096
                                type: string
                              providers:
                                description: >-
                                  The other Providers of this namespace whose marks the host sees there. Two
                                  share it only if each lists the other.
                                items:
                                  maxLength: 253
                                  type: string
                                maxItems: 1024
                                type: array
                              storageClass:
                                description: The storage class.
                                maxLength: 253
                                type: string
                            required:
                            - path
                            - providers
                            - storageClass
                            type: object
                          maxItems: 64
                          type: array
                      type: object
                    labels:
                      additionalProperties:
                        maxLength: 1024
                        type: string
                      description: What selectors and topology keys match. `name` is always among them.
                      maxProperties: 128
                      type: object
                    name:
                      description: The failure domain's name.
                      maxLength: 1024
                      type: string
                    unavailable:
                      description: Why it takes no new VMs for now.
                      enum:
                      - Offline
                      - NotReporting
                      - Maintenance
                      - PrivilegesMissing
                      - null
                      nullable: true
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 1024
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              fencing:
                description: How each entry of `spec.fencing` stands.
                items:
                  properties:
                    failureDomain:
                      description: The failure domain's name.
                      maxLength: 253
                      type: string
                    message:
                      description: What stands in the way of a power-off.
                      maxLength: 1024
                      type: string
                    state:
                      description: "`Armed`: the host and its BMC answer. `Unusable`: the BMC could not power it off. `Silent`: the host does not answer. `Off`: the BMC has confirmed a power-off, and the host is fenced until it answers again."
                      enum:
                      - Armed
                      - Unusable
                      - Silent
                      - "Off"
                      type: string
                  required:
                  - failureDomain
                  - state
                  type: object
                maxItems: 64
                type: array
              installation:
                description: >-
                  The id of this cluster, which marks on the backend carry. It follows from the
                  UID of the namespace `kube-system`.
                maxLength: 1024
                nullable: true
                type: string
              lease:
                description: >-
                  The Lease that shows the provider to be running, as `NAMESPACE/NAME`. Unset
                  with `--no-leader-elect`.
                maxLength: 1024
                nullable: true
                type: string
              leftovers:
                description: >-
                  Files that were kept when their VM was deleted. An entry goes when its file
                  does.
                items:
                  properties:
                    command:
                      description: The command that removes it. Make sure first that no VM uses it.
                      maxLength: 1024
                      type: string
                    failureDomain:
                      description: A failure domain that reaches the file.
                      maxLength: 1024
                      type: string
                    machine:
                      description: >-
                        The name of the machine that the file belonged to, as `NAMESPACE/NAME` for a
                        tenant's.
                      maxLength: 1024
                      type: string
                    path:
                      description: What the backend calls the file.
                      maxLength: 1024
                      type: string
                  required:
                  - command
                  - failureDomain
                  - machine
                  - path
                  type: object
                maxItems: 2048
                type: array
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes.
                format: int64
                nullable: true
                type: integer
              unclaimedVMs:
                description: >-
                  The names of VMs that are on the backend and have no machine, as
                  `NAMESPACE/NAME` for a tenant's. A new VirtualMachine of such a name is placed nowhere else.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 2048
                type: array
              unclaimedVolumes:
                description: >-
                  The disks of volumes that are on the backend and have no VMVolume. A new
                  VMVolume of the same name gets no blank disk.
                items:
                  properties:
                    backendRef:
                      description: What the backend calls the disk.
                      maxLength: 1024
                      type: string
                    failureDomain:
                      description: A failure domain that reaches the disk.
                      maxLength: 1024
                      type: string
                    id:
                      description: The id that its VMVolume had.
                      maxLength: 1024
                      type: string
                  required:
                  - backendRef
                  - failureDomain
                  - id
                  type: object
                maxItems: 2048
                type: array
              workload:
                description: The Deployment that the operator runs for this Provider.
                nullable: true
                properties:
                  deploymentName:
                    description: The Deployment's name.
                    maxLength: 1024
                    type: string
                  namespace:
                    description: The Deployment's namespace.
                    maxLength: 1024
                    type: string
                  observedGeneration:
                    description: The Provider's `metadata.generation` that the Deployment was made from.
                    format: int64
                    nullable: true
                    type: integer
                  readyReplicas:
                    description: >-
                      How many of its pods are ready. With none, the rest of this status may be out
                      of date.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                required:
                - deploymentName
                - namespace
                - readyReplicas
                type: object
            type: object
        required:
        - spec
        title: Provider
        type: object
    served: true
    storage: true
    subresources:
      status: {}
