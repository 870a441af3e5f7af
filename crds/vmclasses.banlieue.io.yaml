# Written by `banlieue crdgen`; edit the types in crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/provider: infrastructure-banlieue
  name: vmclasses.banlieue.io
spec:
  group: banlieue.io
  names:
    categories:
    - banlieue
    - banlieue-all
    kind: VMClass
    plural: vmclasses
    shortNames:
    - vmc
    singular: vmclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.hardware.cpus
      name: CPUs
      type: integer
    - jsonPath: .spec.hardware.memoryMiB
      name: MemoryMiB
      type: integer
    - jsonPath: .spec.firmware
      name: Firmware
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A size of machine that VirtualMachines share. A VM keeps the class as it was
          when the VM was placed, unless its updatePolicy says to follow it.
        properties:
          spec:
            description: A size of machine, and what a backend must offer to run it.
            properties:
              features:
                description: Features that the failure domain must have.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 64
                type: array
              firmware:
                default: efi
                description: >-
                  How the VM boots. `efi-secure` needs a failure domain with the feature
                  `efiSecureBoot`.
                enum:
                - bios
                - efi
                - efi-secure
                type: string
              hardware:
                description: CPUs, memory and disks.
                properties:
                  cpuModel:
                    description: The CPU model in the backend's terms, such as `host` or `x86-64-v3`.
                    maxLength: 63
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a CPU model's name, such as host or x86-64-v3
                      rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                  cpus:
                    description: The number of virtual CPUs, over all sockets.
                    format: int32
                    maximum: 256.0
                    minimum: 1.0
                    type: integer
                  disks:
                    description: The disks, in order. The first holds the image and the rest start empty.
                    items:
                      properties:
                        bus:
                          description: The bus. By default, one that the guest's family has drivers for.
                          enum:
                          - virtio
                          - scsi
                          - sata
                          - null
                          nullable: true
                          type: string
                        name:
                          description: The disk's name within the VM.
                          maxLength: 63
                          type: string
                          x-kubernetes-validations:
                          - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                            rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                        performance:
                          description: Caching, discard and limits.
                          properties:
                            aio:
                              description: How the host does the disk's I/O. By default, as the backend chooses.
                              enum:
                              - native
                              - threads
                              - io_uring
                              - null
                              nullable: true
                              type: string
                            cache:
                              description: How the host caches the disk. By default, as the backend chooses.
                              enum:
                              - none
                              - writethrough
                              - writeback
                              - directsync
                              - unsafe
                              - null
                              nullable: true
                              type: string
                            discard:
                              description: >-
                                Whether space that the guest frees goes back to the storage. By default, where
                                the storage is thin.
                              nullable: true
                              type: boolean
                            iothread:
                              description: Whether the disk has an I/O thread of its own. By default, where its bus allows.
                              nullable: true
                              type: boolean
                            readIOPS:
                              description: The most reads a second.
                              format: int32
                              maximum: 2147483647
                              minimum: 1.0
                              nullable: true
                              type: integer
                            readMiBps:
                              description: The most MiB read a second.
                              format: int32
                              maximum: 2147483647
                              minimum: 1.0
                              nullable: true
                              type: integer
                            ssd:
                              description: >-
                                Whether the guest sees an SSD. By default, where the storage is thin and the
                                bus allows.
                              nullable: true
                              type: boolean
                            writeIOPS:
                              description: The most writes a second.
                              format: int32
                              maximum: 2147483647
                              minimum: 1.0
                              nullable: true
                              type: integer
                            writeMiBps:
                              description: The most MiB written a second.
                              format: int32
                              maximum: 2147483647
                              minimum: 1.0
                              nullable: true
                              type: integer
                          type: object
                          x-kubernetes-validations:
                          - message: aio native needs cache none or directsync
                            rule: "!has(self.aio) || self.aio != 'native' || !has(self.cache) || self.cache in ['none', 'directsync']"
                        provisioning:
                          description: >-
                            Whether space is taken up front. A hint, followed where the storage allows.
                            Unset means `thin`.
                          enum:
                          - thin
                          - thick
                          - eagerZeroed
                          type: string
                        sizeGiB:
                          description: The size in GiB. The OS disk is never smaller than its image.
                          format: int32
                          maximum: 65536.0
                          minimum: 1.0
                          type: integer
                        storageClass:
                          description: One of the Provider's storage classes.
                          maxLength: 253
                          minLength: 1
                          type: string
                      required:
                      - name
                      - sizeGiB
                      - storageClass
                      type: object
                    maxItems: 32
                    minItems: 1
                    type: array
                    x-kubernetes-validations:
                    - message: two entries have the same name; give each its own
                      rule: self.all(a, self.exists_one(b, a.name == b.name))
                  maxCPUs:
                    description: How many CPUs the VM can grow to while it runs.
                    format: int32
                    maximum: 256.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  maxMemoryMiB:
                    description: How much memory the VM can grow to while it runs.
                    format: int32
                    maximum: 4194304.0
                    minimum: 128.0
                    nullable: true
                    type: integer
                  memoryMiB:
                    description: Memory in MiB.
                    format: int32
                    maximum: 4194304.0
                    minimum: 128.0
                    type: integer
                  sockets:
                    description: How many sockets the CPUs are spread over. Unset means 1.
                    format: int32
                    maximum: 64.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                required:
                - cpus
                - disks
                - memoryMiB
                type: object
                x-kubernetes-validations:
                - message: maxCPUs must not be below cpus
                  rule: "!has(self.maxCPUs) || self.maxCPUs >= self.cpus"
                - message: sockets must divide cpus, or maxCPUs if that is set
                  rule: "!has(self.sockets) || (has(self.maxCPUs) ? self.maxCPUs : self.cpus) % self.sockets == 0"
                - message: maxMemoryMiB must be above memoryMiB
                  rule: "!has(self.maxMemoryMiB) || self.maxMemoryMiB > self.memoryMiB"
              highAvailability:
                description: Has the hypervisor restart a VM after its host fails.
                properties:
                  enabled:
                    description: "Switches it on: an HA resource on Proxmox, vSphere HA and DRS settings, or on libvirt a failover among hosts that share the VM's storage, and otherwise autostart."
                    type: boolean
                  restartPriority:
                    description: Which VMs are restarted first, on vSphere and libvirt. Unset means `Medium`.
                    enum:
                    - Lowest
                    - Low
                    - Medium
                    - High
                    - Highest
                    - null
                    nullable: true
                    type: string
                required:
                - enabled
                type: object
              network:
                description: The network interfaces.
                properties:
                  interfaces:
                    description: The interfaces, in order.
                    items:
                      properties:
                        ipam:
                          description: How the interface gets its address. `{}` means DHCP.
                          properties:
                            dhcp4:
                              description: >-
                                Whether the guest asks for an IPv4 address by DHCP. By default it does, unless
                                `static` or `pool` gives it an address.
                              nullable: true
                              type: boolean
                            ipv6:
                              description: How the guest asks for an IPv6 address. By default, that is left to the guest.
                              enum:
                              - SLAAC
                              - DHCPv6
                              - null
                              nullable: true
                              type: string
                            pool:
                              description: Addresses claimed from a pool.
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
                                poolRef:
                                  description: The IPAM pool, in the same namespace.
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
                              required:
                              - poolRef
                              type: object
                            static:
                              description: >-
                                Settings that the class's VMs share. Each VM gives its own address in
                                `networkOverrides`.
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
                                prefix:
                                  description: >-
                                    The length of the subnet's prefix. A VM whose address has another says so in
                                    `Synced`.
                                  format: int32
                                  maximum: 128.0
                                  minimum: 0.0
                                  nullable: true
                                  type: integer
                              type: object
                          type: object
                          x-kubernetes-validations:
                          - message: set static or pool, not both
                            rule: "!has(self.static) || !has(self.pool)"
                        model:
                          description: The device model. By default, one that the guest's family has drivers for.
                          enum:
                          - virtio
                          - e1000
                          - e1000e
                          - rtl8139
                          - vmxnet3
                          - null
                          nullable: true
                          type: string
                        mtu:
                          description: The MTU, if not the network's own.
                          format: int32
                          maximum: 65535.0
                          minimum: 68.0
                          nullable: true
                          type: integer
                        name:
                          description: The interface's name within the VM.
                          maxLength: 63
                          type: string
                          x-kubernetes-validations:
                          - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                            rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                        networkClass:
                          description: One of the Provider's network classes.
                          maxLength: 253
                          minLength: 1
                          type: string
                        trunks:
                          description: The VLANs that pass to the guest with their tags.
                          items:
                            format: int32
                            maximum: 4094.0
                            minimum: 1.0
                            type: integer
                          maxItems: 256
                          type: array
                      required:
                      - ipam
                      - name
                      - networkClass
                      type: object
                    maxItems: 16
                    minItems: 1
                    type: array
                    x-kubernetes-validations:
                    - message: two entries have the same name; give each its own
                      rule: self.all(a, self.exists_one(b, a.name == b.name))
                required:
                - interfaces
                type: object
              securityGroups:
                description: >-
                  Security groups of Proxmox's firewall, in the order that they apply. No other
                  backend takes such a VM.
                items:
                  maxLength: 18
                  type: string
                  x-kubernetes-validations:
                  - message: "must be a security group's name: a letter, then 1 to 17 letters, digits, '-' and '_'"
                    rule: self.matches(r'^[A-Za-z][-A-Za-z0-9_]+$')
                maxItems: 16
                type: array
              tpmEnabled:
                description: >-
                  Gives each VM its own TPM 2.0. Needs the feature `vtpm`. A Kairos image must be
                  one that is installed for each VM.
                type: boolean
            required:
            - hardware
            - network
            type: object
        required:
        - spec
        title: VMClass
        type: object
    served: true
    storage: true
