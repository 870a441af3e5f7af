# Written by `banlieue crdgen`; edit the types in crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/provider: infrastructure-banlieue
  name: virtualmachinesets.banlieue.io
spec:
  group: banlieue.io
  names:
    categories:
    - banlieue
    - banlieue-all
    kind: VirtualMachineSet
    plural: virtualmachinesets
    shortNames:
    - vmset
    singular: virtualmachineset
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.availableReplicas
      name: Available
      type: integer
    - jsonPath: .status.updatedReplicas
      name: Updated
      type: integer
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: VMs with stable names, addresses and volumes.
        properties:
          spec:
            description: How many VMs to run, and what they look like.
            properties:
              addressing:
                description: Static addresses. The first VM gets the first of them, and so on.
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
                  interface:
                    description: The interface of the class that gets the address.
                    maxLength: 63
                    type: string
                    x-kubernetes-validations:
                    - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                      rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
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
                  pool:
                    description: >-
                      IPv4 addresses, `LOW-HIGH` ranges and CIDRs, which are used in order. The
                      gateway and the subnet's first and last address are passed over.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                  prefix:
                    description: The length of the subnet's prefix.
                    format: int32
                    maximum: 32.0
                    minimum: 0.0
                    type: integer
                  rangeEnd:
                    description: >-
                      The last address. An address is free again only once its VM is gone, so leave
                      spares.
                    maxLength: 45
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be an IP address with no prefix, such as 192.0.2.10
                      rule: isIP(self)
                  rangeStart:
                    description: The first address of a single range.
                    maxLength: 45
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be an IP address with no prefix, such as 192.0.2.10
                      rule: isIP(self)
                required:
                - interface
                - prefix
                type: object
                x-kubernetes-validations:
                - message: set pool, or both rangeStart and rangeEnd
                  rule: "has(self.pool) ? !has(self.rangeStart) && !has(self.rangeEnd) : has(self.rangeStart) && has(self.rangeEnd)"
              progressDeadlineSeconds:
                default: 1800
                description: >-
                  A VM that has been unavailable for this long is reported as failing. It is
                  never deleted for that.
                format: int32
                maximum: 2147483647
                minimum: 1.0
                type: integer
              readiness:
                description: The condition that makes a running VM available. Unset means `GuestReady`.
                enum:
                - GuestReady
                - InfrastructureReady
                - null
                nullable: true
                type: string
              replicas:
                default: 1
                description: >-
                  How many VMs there are, from `NAME-0` up. Lowering it destroys the last ones,
                  and keeps their volumes.
                format: int32
                maximum: 1000.0
                minimum: 0.0
                type: integer
              template:
                description: >-
                  What each VM is made from. A new `imageRef` or `userData` takes a new VM, and
                  other edits reach those that exist.
                properties:
                  annotations:
                    additionalProperties:
                      maxLength: 262144
                      type: string
                    description: >-
                      Annotations for each member. Keys under `banlieue.io/` are refused, except
                      `restart` and `migrate`.
                    maxProperties: 128
                    type: object
                    x-kubernetes-validations:
                    - message: keys under banlieue.io/ are for banlieue's own records; remove them
                      rule: >-
                        self.all(key, !key.startsWith('banlieue.io/') || key in ["banlieue.io/restart",
                        "banlieue.io/migrate"])
                    - message: >-
                        these would keep a VM from being destroyed; remove cluster.x-k8s.io/paused and
                        clusterctl.cluster.x-k8s.io/delete-for-move
                      rule: >-
                        self.all(key, !(key in ["cluster.x-k8s.io/paused",
                        "clusterctl.cluster.x-k8s.io/delete-for-move"]))
                  labels:
                    additionalProperties:
                      maxLength: 1024
                      type: string
                    description: Labels for each member. Keys under `banlieue.io/` are refused.
                    maxProperties: 128
                    type: object
                    x-kubernetes-validations:
                    - message: keys under banlieue.io/ are for banlieue's own records; remove them
                      rule: >-
                        self.all(key, !key.startsWith('banlieue.io/') || key in ["banlieue.io/restart",
                        "banlieue.io/migrate"])
                  spec:
                    description: Each member's spec.
                    properties:
                      adopt:
                        description: Takes over a VM that exists, in place of making one. It cannot be changed.
                        nullable: true
                        properties:
                          id:
                            description: >-
                              On libvirt, the domain's name or UUID. On Proxmox, the VMID. On vSphere, the
                              instance UUID or an id such as `vm-42`.
                            maxLength: 253
                            minLength: 1
                            type: string
                          providerName:
                            description: The Provider that has the VM. You need the verb `adopt` on it.
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                              rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                          providerNamespace:
                            description: That Provider's namespace, if it is a shared one.
                            maxLength: 253
                            nullable: true
                            type: string
                            x-kubernetes-validations:
                            - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                              rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                        required:
                        - id
                        - providerName
                        type: object
                      classRef:
                        description: The VMClass that gives the VM its size.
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
                      deletionPolicy:
                        description: "`Retain` has deletion take our mark off the VM and leave it as it is. Unset means `Delete`, but `Retain` for an adopted VM."
                        enum:
                        - Delete
                        - Retain
                        - null
                        nullable: true
                        type: string
                      deletionProtection:
                        description: While true, deletion is refused. If one gets through, the VM is retained.
                        type: boolean
                      desiredPowerState:
                        default: PoweredOn
                        description: The power state to keep the VM in.
                        enum:
                        - PoweredOn
                        - PoweredOff
                        - Suspended
                        type: string
                      folder:
                        description: |-
                          The vSphere folder that the VM is made in. By default, that of its template if that was imported, else the top.
                          On a shared Provider it is below a folder of the namespace's name.
                        maxLength: 1024
                        nullable: true
                        type: string
                      hardwareOverride:
                        description: Sizes that replace the class's for this VM.
                        properties:
                          cpus:
                            description: The number of virtual CPUs.
                            format: int32
                            maximum: 256.0
                            minimum: 1.0
                            nullable: true
                            type: integer
                          diskOverrides:
                            description: Larger sizes for disks of the class.
                            items:
                              properties:
                                name:
                                  description: The disk's name in the class.
                                  maxLength: 63
                                  type: string
                                  x-kubernetes-validations:
                                  - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                                    rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                                sizeGiB:
                                  description: "The size in GiB: no less than the class's."
                                  format: int32
                                  maximum: 65536.0
                                  minimum: 1.0
                                  type: integer
                              required:
                              - name
                              - sizeGiB
                              type: object
                            maxItems: 32
                            type: array
                            x-kubernetes-validations:
                            - message: two entries have the same name; give each its own
                              rule: self.all(a, self.exists_one(b, a.name == b.name))
                          memoryMiB:
                            description: Memory in MiB.
                            format: int32
                            maximum: 4194304.0
                            minimum: 128.0
                            nullable: true
                            type: integer
                        type: object
                      hooks:
                        description: >-
                          Jobs that run after the VM is created, and before it is destroyed. Setting one
                          takes the right to create Jobs.
                        properties:
                          postCreate:
                            description: >-
                              Runs once, when the VM first runs and has an address. The VM is not Ready until
                              it has ended.
                            nullable: true
                            properties:
                              command:
                                description: The program and its arguments. By default, the image's.
                                items:
                                  maxLength: 16384
                                  type: string
                                maxItems: 64
                                type: array
                              deadlineSeconds:
                                description: How long the Job may take, with its two retries. Unset means 600.
                                format: int32
                                maximum: 86400.0
                                minimum: 1.0
                                nullable: true
                                type: integer
                              env:
                                additionalProperties:
                                  maxLength: 1024
                                  type: string
                                description: >-
                                  Environment variables, beside `VM_NAME`, `VM_NAMESPACE`, `VM_ADDRESS` and
                                  `VM_ADDRESSES`.
                                maxProperties: 128
                                type: object
                                x-kubernetes-validations:
                                - message: a name has only letters, digits and underscores, and does not begin with VM_
                                  rule: >-
                                    self.all(name, name.matches('^[A-Za-z_][A-Za-z0-9_]*$') &&
                                    !name.startsWith('VM_'))
                              failurePolicy:
                                description: >-
                                  With `Fail`, the VM waits for a Job that succeeds. With `Ignore`, it goes on
                                  with a warning. Unset means `Fail`.
                                enum:
                                - Fail
                                - Ignore
                                type: string
                              image:
                                description: The container's image.
                                maxLength: 512
                                minLength: 1
                                type: string
                              runAsUser:
                                description: The user to run as. By default the image's, which must be a number other than 0.
                                format: int32
                                maximum: 2147483647
                                minimum: 1.0
                                nullable: true
                                type: integer
                              secretRef:
                                description: A Secret whose keys become environment variables.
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
                              serviceAccountName:
                                description: The pod's ServiceAccount. Without one it gets no token.
                                maxLength: 253
                                nullable: true
                                type: string
                                x-kubernetes-validations:
                                - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                                  rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                            required:
                            - image
                            type: object
                          preDelete:
                            description: >-
                              Runs when the VirtualMachine is deleted. The VM is left as it is until the hook
                              has ended.
                            nullable: true
                            properties:
                              command:
                                description: The program and its arguments. By default, the image's.
                                items:
                                  maxLength: 16384
                                  type: string
                                maxItems: 64
                                type: array
                              deadlineSeconds:
                                description: How long the Job may take, with its two retries. Unset means 600.
                                format: int32
                                maximum: 86400.0
                                minimum: 1.0
                                nullable: true
                                type: integer
                              env:
                                additionalProperties:
                                  maxLength: 1024
                                  type: string
                                description: >-
                                  Environment variables, beside `VM_NAME`, `VM_NAMESPACE`, `VM_ADDRESS` and
                                  `VM_ADDRESSES`.
                                maxProperties: 128
                                type: object
                                x-kubernetes-validations:
                                - message: a name has only letters, digits and underscores, and does not begin with VM_
                                  rule: >-
                                    self.all(name, name.matches('^[A-Za-z_][A-Za-z0-9_]*$') &&
                                    !name.startsWith('VM_'))
                              failurePolicy:
                                description: >-
                                  With `Fail`, the VM waits for a Job that succeeds. With `Ignore`, it goes on
                                  with a warning. Unset means `Fail`.
                                enum:
                                - Fail
                                - Ignore
                                type: string
                              image:
                                description: The container's image.
                                maxLength: 512
                                minLength: 1
                                type: string
                              runAsUser:
                                description: The user to run as. By default the image's, which must be a number other than 0.
                                format: int32
                                maximum: 2147483647
                                minimum: 1.0
                                nullable: true
                                type: integer
                              secretRef:
                                description: A Secret whose keys become environment variables.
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
                              serviceAccountName:
                                description: The pod's ServiceAccount. Without one it gets no token.
                                maxLength: 253
                                nullable: true
                                type: string
                                x-kubernetes-validations:
                                - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                                  rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                            required:
                            - image
                            type: object
                        type: object
                      imageRef:
                        description: >-
                          The VMImage to boot. It cannot be changed, and is needed unless `adopt` or
                          `source` is set.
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
                      migrationPolicy:
                        default: automatic
                        description: >-
                          Whether the VM may move when its place no longer fits. No policy destroys a
                          disk.
                        enum:
                        - automatic
                        - manual
                        - never
                        type: string
                      networkOverrides:
                        description: >-
                          Addresses and networks for interfaces of the class. The first static address
                          fills the placeholders in user data.
                        items:
                          properties:
                            additionalAddresses:
                              description: More fixed addresses, such as one of the other family.
                              items:
                                properties:
                                  address:
                                    description: The interface's IPv4 or IPv6 address.
                                    maxLength: 45
                                    type: string
                                    x-kubernetes-validations:
                                    - message: must be an IP address with no prefix, such as 192.0.2.10
                                      rule: isIP(self)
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
                                  prefix:
                                    description: The length of the subnet's prefix.
                                    format: int32
                                    maximum: 128.0
                                    minimum: 0.0
                                    type: integer
                                required:
                                - address
                                - prefix
                                type: object
                                x-kubernetes-validations:
                                - message: prefix must be at most 32 for an IPv4 address
                                  rule: self.address.contains(':') || self.prefix <= 32
                                - message: gateway and address must both be IPv4 or both be IPv6
                                  rule: "!has(self.gateway) || self.gateway.contains(':') == self.address.contains(':')"
                              maxItems: 4
                              type: array
                            macAddress:
                              description: >-
                                The MAC address. By default, one derived from the VM's id, or the one that it
                                had when it was adopted.
                              maxLength: 17
                              nullable: true
                              type: string
                              x-kubernetes-validations:
                              - message: must be a unicast MAC address, such as 52:54:00:12:34:56
                                rule: self.matches(r'^[0-9A-Fa-f][02468ACEace](:[0-9A-Fa-f]{2}){5}$')
                            name:
                              description: The interface's name in the class.
                              maxLength: 63
                              type: string
                              x-kubernetes-validations:
                              - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                                rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                            networkClass:
                              description: A network class in place of the one that the VMClass names.
                              maxLength: 253
                              minLength: 1
                              nullable: true
                              type: string
                            static:
                              description: >-
                                The address. What it leaves out comes from the class, then from the Provider's
                                subnet.
                              nullable: true
                              properties:
                                address:
                                  description: The interface's IPv4 or IPv6 address.
                                  maxLength: 45
                                  type: string
                                  x-kubernetes-validations:
                                  - message: must be an IP address with no prefix, such as 192.0.2.10
                                    rule: isIP(self)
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
                                prefix:
                                  description: The length of the subnet's prefix.
                                  format: int32
                                  maximum: 128.0
                                  minimum: 0.0
                                  type: integer
                              required:
                              - address
                              - prefix
                              type: object
                              x-kubernetes-validations:
                              - message: prefix must be at most 32 for an IPv4 address
                                rule: self.address.contains(':') || self.prefix <= 32
                              - message: gateway and address must both be IPv4 or both be IPv6
                                rule: "!has(self.gateway) || self.gateway.contains(':') == self.address.contains(':')"
                          required:
                          - name
                          type: object
                        maxItems: 16
                        type: array
                        x-kubernetes-validations:
                        - message: two entries have the same name; give each its own
                          rule: self.all(a, self.exists_one(b, a.name == b.name))
                      onGuestShutdown:
                        description: >-
                          Whether a VM that stops by itself is started again. Unset means `Restart`. A
                          pool's members always `Stay`.
                        enum:
                        - Restart
                        - Stay
                        type: string
                      paused:
                        description: While true, nothing is done to the VM, and its deletion waits.
                        type: boolean
                      placement:
                        description: Where the VM may run. By default, on any Provider that serves its namespace.
                        properties:
                          antiAffinity:
                            description: Keeps the VM apart from others in its namespace.
                            items:
                              properties:
                                labelSelector:
                                  description: The VMs to stay away from.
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
                                mode:
                                  description: Whether the rule must hold, or is only tried. Unset means `required`.
                                  enum:
                                  - required
                                  - preferred
                                  type: string
                                topologyKey:
                                  description: The failure domain label whose value must differ, such as `host`.
                                  maxLength: 317
                                  minLength: 1
                                  type: string
                              required:
                              - labelSelector
                              - topologyKey
                              type: object
                            maxItems: 16
                            type: array
                          failureDomainSelector:
                            description: Picks failure domains by their labels.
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
                          providerSelector:
                            description: Picks Providers by their labels.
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
                          topologySpread:
                            description: Spreads VMs of its namespace evenly. It is looked at only when the VM is placed.
                            items:
                              properties:
                                labelSelector:
                                  description: The VMs to count.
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
                                maxSkew:
                                  description: >-
                                    How many more of those VMs one value of the label may have than the value with
                                    the fewest.
                                  format: int32
                                  maximum: 2147483647
                                  minimum: 1.0
                                  type: integer
                                topologyKey:
                                  description: The failure domain label to spread over, such as `rack`.
                                  maxLength: 317
                                  minLength: 1
                                  type: string
                                whenUnsatisfiable:
                                  description: Whether the VM waits if the rule cannot be kept. Unset means `DoNotSchedule`.
                                  enum:
                                  - DoNotSchedule
                                  - ScheduleAnyway
                                  type: string
                              required:
                              - labelSelector
                              - maxSkew
                              - topologyKey
                              type: object
                            maxItems: 16
                            type: array
                        type: object
                      rescue:
                        description: >-
                          While it is set, the VM boots from an ISO, with its disks attached. Setting it
                          or removing it restarts the VM.
                        nullable: true
                        properties:
                          imageRef:
                            description: >-
                              A VMImage that is an ISO, and has the `template.installMode` `manual` or
                              `deferred`.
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
                        required:
                        - imageRef
                        type: object
                      securityGroups:
                        description: Security groups of Proxmox's firewall, which apply after the class's.
                        items:
                          maxLength: 18
                          type: string
                          x-kubernetes-validations:
                          - message: "must be a security group's name: a letter, then 1 to 17 letters, digits, '-' and '_'"
                            rule: self.matches(r'^[A-Za-z][-A-Za-z0-9_]+$')
                        maxItems: 16
                        type: array
                      source:
                        description: Makes the VM a clone, with a copy of another VM's disks. It cannot be changed.
                        nullable: true
                        properties:
                          backupRef:
                            description: A VirtualMachineBackup in this namespace.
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
                          snapshotRef:
                            description: A VirtualMachineSnapshot in this namespace.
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
                          virtualMachineRef:
                            description: >-
                              A VirtualMachine in this namespace. A snapshot of it is taken, and deleted once
                              the clone exists.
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
                        type: object
                        x-kubernetes-validations:
                        - message: set exactly one of snapshotRef, backupRef and virtualMachineRef
                          rule: "[has(self.snapshotRef), has(self.backupRef), has(self.virtualMachineRef)].filter(it, it).size() == 1"
                      sshKeys:
                        description: The public keys that may log in to the guest.
                        items:
                          properties:
                            secretRef:
                              description: >-
                                A Secret in the VM's namespace, with one public key on each line. By default,
                                all its keys are read.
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
                            user:
                              description: >-
                                The guest's user that they log in as. By default, the one that the image has
                                for this.
                              maxLength: 32
                              nullable: true
                              type: string
                              x-kubernetes-validations:
                              - message: must be letters, digits and '_', and after the first also '-' and '.'
                                rule: self.matches(r'^[A-Za-z0-9_][-A-Za-z0-9_.]*$')
                          required:
                          - secretRef
                          type: object
                        maxItems: 16
                        type: array
                      tags:
                        description: Tags for the VM on its backend.
                        items:
                          maxLength: 63
                          type: string
                          x-kubernetes-validations:
                          - message: must be letters, digits and '_', and after the first also '-', '+' and '.'
                            rule: self.matches(r'^[A-Za-z0-9_][-A-Za-z0-9_+.]*$')
                        maxItems: 64
                        type: array
                      updatePolicy:
                        description: How edits and drift reach the VM.
                        properties:
                          class:
                            description: >-
                              Whether edits to the VMClass reach this VM. Unset means `Pinned`, by which they
                              do not. A new `classRef` or override always does.
                            enum:
                            - Pinned
                            - Follow
                            type: string
                          drift:
                            description: >-
                              What is done about changes made on the hypervisor. Unset means `Correct`, but
                              `Report` for an adopted VM.
                            enum:
                            - Correct
                            - Report
                            - null
                            nullable: true
                            type: string
                          restart:
                            description: "Whether the VM is restarted for changes that need it. Unset means `Manual`: it is restarted once for each new value of the annotation `banlieue.io/restart`."
                            enum:
                            - Manual
                            - Automatic
                            type: string
                        type: object
                      userData:
                        description: What the guest is given at its first boot.
                        nullable: true
                        properties:
                          configMapRef:
                            description: A ConfigMap in the VM's namespace. The default key is `user-data`.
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
                          retain:
                            description: >-
                              Leaves data from a Secret on the backend, for a guest that reads it at each
                              boot. By default it is removed once the guest has read it.
                            type: boolean
                          secretRef:
                            description: A Secret in the VM's namespace. The default key is `user-data`.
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
                          substitute:
                            description: "`false` leaves the placeholders in the data as they are written. Unset means `true`."
                            nullable: true
                            type: boolean
                        type: object
                        x-kubernetes-validations:
                        - message: set exactly one of secretRef and configMapRef
                          rule: has(self.secretRef) != has(self.configMapRef)
                      volumes:
                        description: The VMVolumes of this namespace to attach.
                        items:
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
                        maxItems: 16
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                    required:
                    - classRef
                    type: object
                    x-kubernetes-validations:
                    - message: imageRef is needed, unless adopt or source is set
                      rule: has(self.imageRef) || has(self.adopt) || has(self.source)
                    - message: source takes the place of imageRef and adopt; remove those
                      rule: "!has(self.source) || !has(self.imageRef) && !has(self.adopt)"
                required:
                - spec
                type: object
              updateStrategy:
                description: How outdated VMs are replaced, which destroys their OS disks.
                properties:
                  maxUnavailable:
                    description: How many VMs a `RollingUpdate` replaces at a time. Unset means 1.
                    format: int32
                    maximum: 1000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  type:
                    default: OnDelete
                    description: >-
                      With `OnDelete`, a VM is replaced only when you delete it. With
                      `RollingUpdate`, the set deletes it.
                    enum:
                    - OnDelete
                    - RollingUpdate
                    type: string
                type: object
              volumeTemplates:
                description: Each VM gets a VMVolume `VM-NAME` for each of these. The set never deletes one.
                items:
                  properties:
                    name:
                      description: The end of each VMVolume's name.
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                        rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                    sizeGiB:
                      description: The size in GiB. Raising it grows the volumes that exist.
                      format: int32
                      maximum: 65536.0
                      minimum: 1.0
                      type: integer
                    storageClass:
                      description: One of the Provider's storage classes. Volumes that exist keep theirs.
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - name
                  - sizeGiB
                  - storageClass
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: two entries have the same name; give each its own
                  rule: self.all(a, self.exists_one(b, a.name == b.name))
            required:
            - template
            type: object
          status:
            default: {}
            description: The set's VMs, counted.
            nullable: true
            properties:
              availableReplicas:
                default: 0
                description: Those that are Ready, and meet `readiness` if they are to run.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              conditions:
                description: "`Ready` and `Synced`."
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
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes.
                format: int64
                nullable: true
                type: integer
              replicas:
                default: 0
                description: All that are not being deleted.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              updatedReplicas:
                default: 0
                description: Those that have the template's image, user data and address.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: VirtualMachineSet
        type: object
        x-kubernetes-validations:
        - message: a set's name has at most 59 characters, so that its VMs' host names fit
          rule: size(self.metadata.name) <= 59
        - message: a set's VMs are made from an image; use imageRef
          rule: "!has(self.spec.template.spec.adopt) && !has(self.spec.template.spec.source)"
        - message: a volume belongs to one VM at a time; use volumeTemplates
          rule: "!has(self.spec.template.spec.volumes) || size(self.spec.template.spec.volumes) == 0"
        - message: >-
            a retained VM would be in the way of its replacement; remove deletionPolicy
            from the template
          rule: "!has(self.spec.template.spec.deletionPolicy) || self.spec.template.spec.deletionPolicy != 'Retain'"
        - message: >-
            a set's VMs cannot share an address; remove it from the template, and use
            addressing
          rule: "!has(self.spec.template.spec.networkOverrides) || self.spec.template.spec.networkOverrides.all(nic, !has(nic.macAddress) && !has(nic.static) && !has(nic.additionalAddresses))"
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
