# Written by `banlieue crdgen`; edit the types in crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/provider: infrastructure-banlieue
  name: virtualmachines.banlieue.io
spec:
  group: banlieue.io
  names:
    categories:
    - banlieue
    - banlieue-all
    kind: VirtualMachine
    plural: virtualmachines
    shortNames:
    - vm
    singular: virtualmachine
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.classRef.name
      name: Class
      type: string
    - jsonPath: .spec.imageRef.name
      name: Image
      type: string
    - jsonPath: .status.scheduled.providerName
      name: Provider
      type: string
    - jsonPath: .status.scheduled.failureDomain
      name: FailureDomain
      priority: 1
      type: string
    - jsonPath: .status.observedPowerState
      name: Power
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.addresses[0].address
      name: Address
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Reason
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A virtual machine, run by one of the Providers that serve its namespace.
        properties:
          spec:
            description: The VM that is wanted.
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
          status:
            default: {}
            description: Where the VM runs, and how it is doing.
            nullable: true
            properties:
              addresses:
                description: The guest's addresses, in the order of its interfaces.
                items:
                  properties:
                    address:
                      description: The IP address or DNS name.
                      maxLength: 256
                      minLength: 1
                      type: string
                    type:
                      description: What sort of address it is.
                      enum:
                      - Hostname
                      - ExternalIP
                      - InternalIP
                      - ExternalDNS
                      - InternalDNS
                      type: string
                  required:
                  - address
                  - type
                  type: object
                maxItems: 256
                type: array
              claimID:
                description: The `banlieue.io/claim-id` of the claim that the VM's mark on the backend names.
                maxLength: 1024
                nullable: true
                type: string
              conditions:
                description: "`Ready`, `Scheduled`, `PlacementValid`, `InfrastructureReady`, `GuestReady`, `Synced`, `RestartRequired`, `Migrating`, `HighlyAvailable`, `Firewalled`, `UserDataRemoved` and `Paused`."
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
              hardware:
                description: The size that the hypervisor has.
                nullable: true
                properties:
                  classOutdated:
                    description: >-
                      Whether the VMClass has been edited since the VM took it. To take the edit, set
                      `updatePolicy.class` to `Follow`.
                    type: boolean
                  cpus:
                    description: The virtual CPUs.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  disks:
                    description: The disks that belong to the VM.
                    items:
                      properties:
                        name:
                          description: The disk's name.
                          maxLength: 1024
                          type: string
                        sizeGiB:
                          description: The size in whole GiB.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          type: integer
                      required:
                      - name
                      - sizeGiB
                      type: object
                    maxItems: 256
                    type: array
                  memoryMiB:
                    description: The memory in MiB.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  overridden:
                    description: >-
                      The values that `hardwareOverride` gives, such as `cpus` or
                      `disks[os].sizeGiB`. The class gives the rest.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 256
                    type: array
                required:
                - cpus
                - memoryMiB
                type: object
              infrastructureRef:
                description: The machine that stands for the VM on its backend.
                nullable: true
                properties:
                  apiGroup:
                    description: The object's API group.
                    maxLength: 1024
                    type: string
                  kind:
                    description: The object's kind.
                    maxLength: 1024
                    type: string
                  name:
                    description: The object's name.
                    maxLength: 1024
                    type: string
                  namespace:
                    description: The object's namespace, if not the referrer's.
                    maxLength: 1024
                    nullable: true
                    type: string
                required:
                - apiGroup
                - kind
                - name
                type: object
              initialization:
                description: Whether the VM has been made.
                nullable: true
                properties:
                  provisioned:
                    description: True once the infrastructure has been made. It does not go back to false.
                    nullable: true
                    type: boolean
                type: object
              machineState:
                description: >-
                  The machine's `status.state`, while `Ready` is the machine's. Pools and claims
                  act on it.
                enum:
                - Ready
                - Pending
                - Provisioning
                - Restoring
                - Deleting
                - OutOfCapacity
                - HeldByAnotherCluster
                - AlreadyClaimed
                - BackendMissing
                - BackendUnreachable
                - Paused
                - Unobserved
                - GuestShutDown
                - Stopped
                - ProviderNotAlive
                - NotReady
                - null
                nullable: true
                type: string
              migrationStuck:
                description: >-
                  Whether a migration that the VM needs is held up by something that waiting does
                  not end. `Migrating` says what.
                type: boolean
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes.
                format: int64
                nullable: true
                type: integer
              observedPowerState:
                description: The power state last seen on the backend.
                enum:
                - PoweredOn
                - PoweredOff
                - Suspended
                - null
                nullable: true
                type: string
              pendingChanges:
                description: Where the VM differs from its spec.
                items:
                  properties:
                    class:
                      description: What it takes. `Manual` and `Recreate` are never acted on.
                      enum:
                      - InPlace
                      - Restart
                      - Migrate
                      - Manual
                      - Recreate
                      type: string
                    current:
                      description: What the hypervisor has.
                      maxLength: 1024
                      type: string
                    desired:
                      description: What the spec asks for.
                      maxLength: 1024
                      type: string
                    field:
                      description: What differs, such as `cpus` or `disks[data].sizeGiB`.
                      maxLength: 1024
                      type: string
                    message:
                      description: Why it has not been done, and what to do.
                      maxLength: 4096
                      type: string
                  required:
                  - class
                  - current
                  - desired
                  - field
                  - message
                  type: object
                maxItems: 256
                type: array
              restarted:
                description: >-
                  The last value of the annotation `banlieue.io/restart` after which the VM has
                  run again.
                maxLength: 1024
                nullable: true
                type: string
              scheduled:
                description: The placement, once there is one.
                nullable: true
                properties:
                  failureDomain:
                    description: The failure domain.
                    maxLength: 1024
                    type: string
                  providerClass:
                    description: The Provider's class.
                    maxLength: 1024
                    type: string
                  providerName:
                    description: The Provider.
                    maxLength: 1024
                    type: string
                  providerNamespace:
                    default: ""
                    description: The Provider's namespace.
                    maxLength: 1024
                    type: string
                  resolvedNetworks:
                    description: What each network class stands for there.
                    items:
                      properties:
                        backendId:
                          description: The name that the backend uses.
                          maxLength: 1024
                          type: string
                        className:
                          description: The name that the VMClass uses.
                          maxLength: 1024
                          type: string
                      required:
                      - backendId
                      - className
                      type: object
                    maxItems: 256
                    type: array
                  resolvedStorage:
                    description: What each storage class stands for there.
                    items:
                      properties:
                        backendId:
                          description: The name that the backend uses.
                          maxLength: 1024
                          type: string
                        className:
                          description: The name that the VMClass uses.
                          maxLength: 1024
                          type: string
                      required:
                      - backendId
                      - className
                      type: object
                    maxItems: 256
                    type: array
                  scheduledAt:
                    description: When the VM was placed.
                    format: date-time
                    nullable: true
                    type: string
                required:
                - failureDomain
                - providerClass
                - providerName
                type: object
              unclaimedSnapshots:
                description: >-
                  The snapshots that banlieue took of the VM and that have no
                  VirtualMachineSnapshot, by their names on the backend.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
            type: object
        required:
        - spec
        title: VirtualMachine
        type: object
        x-kubernetes-validations:
        - fieldPath: .spec.imageRef
          message: cannot be changed; make another VirtualMachine
          rule: "has(self.spec.imageRef) ? has(oldSelf.spec.imageRef) && self.spec.imageRef == oldSelf.spec.imageRef : !has(oldSelf.spec.imageRef)"
        - fieldPath: .spec.adopt
          message: cannot be changed; make another VirtualMachine
          rule: "has(self.spec.adopt) ? has(oldSelf.spec.adopt) && self.spec.adopt == oldSelf.spec.adopt : !has(oldSelf.spec.adopt)"
        - fieldPath: .spec.source
          message: cannot be changed; make another VirtualMachine
          rule: "has(self.spec.source) ? has(oldSelf.spec.source) && self.spec.source == oldSelf.spec.source : !has(oldSelf.spec.source)"
    served: true
    storage: true
    subresources:
      status: {}
