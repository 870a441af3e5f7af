# Written by `banlieue crdgen`; edit the types in crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    cluster.x-k8s.io/provider: infrastructure-banlieue
    cluster.x-k8s.io/v1beta2: v1alpha1
    clusterctl.cluster.x-k8s.io: ""
  name: proxmoxmachines.infrastructure.banlieue.io
spec:
  group: infrastructure.banlieue.io
  names:
    categories:
    - banlieue
    - banlieue-all
    - cluster-api
    kind: ProxmoxMachine
    plural: proxmoxmachines
    shortNames:
    - pvem
    singular: proxmoxmachine
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.providerRef.name
      name: Provider
      type: string
    - jsonPath: .status.node
      name: Node
      type: string
    - jsonPath: .status.vmid
      name: VMID
      type: integer
    - jsonPath: .status.initialization.provisioned
      name: Provisioned
      type: boolean
    - jsonPath: .status.observedPowerState
      name: Power
      type: string
    - jsonPath: .spec.providerID
      name: ProviderID
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          One VM in a Proxmox VE cluster. The controller makes one for each
          VirtualMachine that it places there, and Cluster API one for each Machine.
        properties:
          spec:
            description: The clone that is wanted.
            properties:
              adoptID:
                description: >-
                  The backend's id of a VM to take over, as in a VirtualMachine's `adopt.id`. No
                  VM is then made.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              architecture:
                description: The guest's CPU architecture. By default, the host's.
                enum:
                - amd64
                - arm64
                - null
                nullable: true
                type: string
              cores:
                description: The cores of each socket.
                format: int32
                maximum: 512.0
                minimum: 1.0
                type: integer
              cpuType:
                description: The CPU model. By default the template's, or `x86-64-v2-AES` if it names none.
                maxLength: 63
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a CPU model's name, such as host or x86-64-v3
                  rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
              dataDisks:
                description: Further disks, which start empty.
                items:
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
                    bus:
                      description: The bus. By default, the OS disk's.
                      enum:
                      - virtio
                      - scsi
                      - sata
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
                    name:
                      description: The disk's name, which is also its serial number.
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                        rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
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
                    sizeGiB:
                      description: The size in GiB.
                      format: int32
                      maximum: 65536.0
                      minimum: 1.0
                      type: integer
                    ssd:
                      description: >-
                        Whether the guest sees an SSD. By default, where the storage is thin and the
                        bus allows.
                      nullable: true
                      type: boolean
                    storage:
                      description: The storage's name.
                      maxLength: 128
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                        rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                    storageClass:
                      description: A storage class of the Provider's, in place of a name.
                      maxLength: 253
                      minLength: 1
                      nullable: true
                      type: string
                    storageSelector:
                      description: >-
                        A CEL expression over `name`, `type`, `shared`, `freeGiB` and `totalGiB`, which
                        picks the storage when the disk is made.
                      maxLength: 1024
                      minLength: 1
                      nullable: true
                      type: string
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
                  required:
                  - name
                  - sizeGiB
                  type: object
                  x-kubernetes-validations:
                  - message: aio native needs cache none or directsync
                    rule: "!has(self.aio) || self.aio != 'native' || !has(self.cache) || self.cache in ['none', 'directsync']"
                  - message: set storage or storageSelector, not both
                    rule: "!has(self.storage) || !has(self.storageSelector)"
                maxItems: 31
                type: array
                x-kubernetes-validations:
                - message: two entries have the same name; give each its own
                  rule: self.all(a, self.exists_one(b, a.name == b.name))
              deletionPolicy:
                description: "For a machine with no VirtualMachine: `Retain` has deletion take our mark off the VM and leave it as it is. Unset means `Delete`, but `Retain` for an adopted VM."
                enum:
                - Delete
                - Retain
                - null
                nullable: true
                type: string
              desiredPowerState:
                default: PoweredOn
                description: The power state to keep the VM in.
                enum:
                - PoweredOn
                - PoweredOff
                - Suspended
                type: string
              failureDomain:
                description: >-
                  The failure domain that the VM was placed in. In a template, the one for
                  Machines that name none.
                maxLength: 256
                minLength: 1
                nullable: true
                type: string
              firmware:
                default: efi
                description: How the VM boots.
                enum:
                - bios
                - efi
                - efi-secure
                type: string
              guestAgent:
                default: cloud-init
                description: What reads user data in the guest.
                enum:
                - cloud-init
                - ignition
                - sysprep
                - none
                type: string
              highAvailability:
                description: If set, the hypervisor restarts the VM after its host fails.
                nullable: true
                properties:
                  apartFrom:
                    description: >-
                      Highly available machines of the same Provider to keep off this one's host.
                      Only one of a pair names the other.
                    items:
                      properties:
                        mode:
                          default: required
                          description: Proxmox keeps only `required` rules, since each of its own is strict.
                          enum:
                          - required
                          - preferred
                          type: string
                        name:
                          description: The machine's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 64
                    type: array
                  failureDomains:
                    description: >-
                      The failure domains that the VM may be restarted in, on Proxmox and libvirt.
                      None listed means any.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 1024
                    type: array
                  pinned:
                    description: Keeps Proxmox's load balancer from migrating the VM.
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
                type: object
              imageRef:
                description: "For Cluster API's machines: a VMImage, in place of the backend's own name for the image. It also gives `architecture`, `osFamily` and `guestAgent`."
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
              isoStorage:
                description: >-
                  The storage for the guest's data CD. By default, that of the Provider's storage
                  class `seed-iso`, else one that takes ISO images, shared if there is one.
                maxLength: 128
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                  rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
              memoryHotPlug:
                description: >-
                  Turns memory hot-plug on, and NUMA with it. The memory must be at least 1024
                  MiB, in steps of 512.
                type: boolean
              memoryMiB:
                description: Memory in MiB.
                format: int32
                maximum: 4194304.0
                minimum: 16.0
                type: integer
              migration:
                description: The VM's part in a VirtualMachineMigration. Written by the controller.
                nullable: true
                properties:
                  dropsSnapshots:
                    description: Whether the VM may leave though it has snapshots.
                    type: boolean
                  id:
                    description: Tells this migration from any other.
                    maxLength: 1024
                    pattern: ^[0-9a-f]{10}$
                    type: string
                  name:
                    description: The VirtualMachineMigration.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                      rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                  otherFailureDomain:
                    description: Where the VM's other copy is.
                    maxLength: 1024
                    type: string
                  step:
                    description: "`Leave` and `Return` stop the VM and put it on standby, `Arrive` creates it on standby, and `Run` takes it off standby."
                    enum:
                    - Leave
                    - Arrive
                    - Run
                    - Return
                    type: string
                required:
                - id
                - name
                - otherFailureDomain
                - step
                type: object
              moveTo:
                description: Where the VM is to go. Written by the controller.
                nullable: true
                properties:
                  cancelled:
                    description: Ends the move as soon as that is safe. It may still arrive.
                    type: boolean
                  failover:
                    description: >-
                      The VM's host is fenced, so the target starts it anew from the storage that the
                      two share.
                    type: boolean
                  failureDomain:
                    description: The failure domain to go to.
                    maxLength: 1024
                    type: string
                  id:
                    description: Tells this move from any other.
                    maxLength: 1024
                    pattern: ^[0-9a-f]{10}$
                    type: string
                  liveOnly:
                    description: If true, the move fails where it would have to wait for a restart.
                    type: boolean
                  location:
                    additionalProperties:
                      maxLength: 1024
                      type: string
                    description: Where that is on the backend.
                    maxProperties: 128
                    type: object
                  networks:
                    additionalProperties:
                      additionalProperties:
                        maxLength: 1024
                        type: string
                      maxProperties: 128
                      type: object
                    default: {}
                    description: The network there, by interface.
                    maxProperties: 128
                    type: object
                  providerRef:
                    description: The Provider to go to, which is in the namespace of the present one.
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
                  storage:
                    additionalProperties:
                      additionalProperties:
                        maxLength: 1024
                        type: string
                      maxProperties: 128
                      type: object
                    default: {}
                    description: The storage there, by disk. A volume is listed as `volume/NAME`.
                    maxProperties: 128
                    type: object
                required:
                - failureDomain
                - id
                - providerRef
                type: object
              nics:
                description: The interfaces, in order.
                items:
                  properties:
                    bridge:
                      description: The bridge or SDN vnet.
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                        rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
                    firewall:
                      description: Puts the interface behind Proxmox's firewall, where that is switched on.
                      type: boolean
                    ipam:
                      description: How the interface gets its address. `{}` means DHCP.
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
                          description: An address claimed from a pool.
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
                          description: A fixed address.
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
                      type: object
                      x-kubernetes-validations:
                      - message: set static or pool, not both
                        rule: "!has(self.static) || !has(self.pool)"
                    macAddress:
                      description: The MAC address. By default, one derived from the machine's id.
                      maxLength: 17
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be a unicast MAC address, such as 52:54:00:12:34:56
                        rule: self.matches(r'^[0-9A-Fa-f][02468ACEace](:[0-9A-Fa-f]{2}){5}$')
                    model:
                      default: virtio
                      description: The device model.
                      enum:
                      - virtio
                      - e1000
                      - e1000e
                      - rtl8139
                      - vmxnet3
                      type: string
                    mtu:
                      description: The MTU, if not the default. Only `virtio` takes one.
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
                      description: A network class of the Provider's, in place of a name.
                      maxLength: 253
                      minLength: 1
                      nullable: true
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
                    vlan:
                      description: The VLAN that the guest's untagged traffic is on.
                      format: int32
                      maximum: 4094.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                  required:
                  - ipam
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set bridge or networkClass
                    rule: has(self.bridge) || has(self.networkClass)
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: two entries have the same name; give each its own
                  rule: self.all(a, self.exists_one(b, a.name == b.name))
              node:
                description: >-
                  The node that the VM is made on. One that is moved later is followed. For
                  Cluster API's machines, the controller sets it.
                maxLength: 128
                type: string
                x-kubernetes-validations:
                - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                  rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
              numa:
                description: Shows the guest a NUMA node for each socket.
                type: boolean
              onGuestShutdown:
                description: Whether a VM that stops by itself is started again. Unset means `Restart`.
                enum:
                - Restart
                - Stay
                type: string
              osDisk:
                default:
                  name: os
                description: The OS disk's name and options. It stays on the template's bus.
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
                  bus:
                    description: The bus that the template's disk is expected on. Another is reported.
                    enum:
                    - virtio
                    - scsi
                    - sata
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
                  name:
                    default: os
                    description: The disk's name, which is also its serial number.
                    maxLength: 63
                    type: string
                    x-kubernetes-validations:
                    - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                      rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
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
              osDiskSizeGiB:
                description: The size of the OS disk in GiB. It is never smaller than the template's.
                format: int32
                maximum: 65536.0
                minimum: 1.0
                type: integer
              osFamily:
                default: linux
                description: The guest's family, which chooses the clock and the default devices.
                enum:
                - linux
                - windows
                - bsd
                - other
                type: string
              pool:
                description: The resource pool, if not the Provider's.
                maxLength: 255
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a resource pool's name, such as apps or team/apps
                  rule: self.matches(r'^[-A-Za-z0-9_.]+(/[-A-Za-z0-9_.]+){0,2}$')
              providerID:
                description: >-
                  Written by the provider before the first power-on. Once it is set, the VM is
                  never made again.
                maxLength: 512
                minLength: 1
                nullable: true
                type: string
              providerRef:
                description: >-
                  The Provider that runs the VM. For Cluster API's machines, the controller sets
                  it.
                properties:
                  name:
                    description: The Provider's name.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                      rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                  namespace:
                    description: >-
                      The namespace of a shared Provider. Only the controller may set it. Unset means
                      this namespace.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                      rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                required:
                - name
                type: object
              readySignal:
                description: What makes the guest ready, as in a VMImage. Unset means `Agent`.
                enum:
                - Agent
                - Marker
                type: string
              rescue:
                description: >-
                  While it is set, the VM boots from an ISO. Setting it or removing it restarts
                  the VM.
                nullable: true
                properties:
                  failureDomain:
                    description: Where it does so.
                    maxLength: 256
                    type: string
                  image:
                    description: The ISO's volume on libvirt. Elsewhere, the template that has it in a CD drive.
                    maxLength: 1024
                    minLength: 1
                    type: string
                  imageName:
                    description: The VMImage that `image` stands for.
                    maxLength: 253
                    type: string
                required:
                - image
                type: object
              retainUserData:
                description: >-
                  Leaves that Secret's data on the backend, for a guest that reads it at each
                  boot. By default it is removed once the guest has read it.
                type: boolean
              securityGroups:
                description: Security groups of the cluster's firewall, in the order that they apply.
                items:
                  maxLength: 18
                  type: string
                  x-kubernetes-validations:
                  - message: "must be a security group's name: a letter, then 1 to 17 letters, digits, '-' and '_'"
                    rule: self.matches(r'^[A-Za-z][-A-Za-z0-9_]+$')
                maxItems: 32
                type: array
              sockets:
                default: 1
                description: The CPU sockets.
                format: int32
                maximum: 64.0
                minimum: 1.0
                type: integer
              source:
                description: >-
                  The snapshot or the backup that the VM's disks are copied from, in place of the
                  image. Written by the controller.
                nullable: true
                properties:
                  backendName:
                    description: What the backend calls the snapshot.
                    maxLength: 80
                    minLength: 1
                    type: string
                  locationName:
                    description: "For a backup of that machine, which need no longer exist: the VMBackupLocation that has it under `backendName`."
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                      rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                  machineID:
                    description: Its `banlieue.io/machine-id`.
                    maxLength: 64
                    minLength: 1
                    type: string
                  machineName:
                    description: >-
                      The machine that has the snapshot, in this namespace and in the same failure
                      domain.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                      rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                  migrated:
                    description: >-
                      For a VM that has come from another backend, what its guest expects. Its disks
                      are then copied from there.
                    nullable: true
                    properties:
                      devices:
                        description: Those that the guest has drivers for.
                        properties:
                          bus:
                            description: A bus that the guest has a driver for.
                            enum:
                            - virtio
                            - scsi
                            - sata
                            - null
                            nullable: true
                            type: string
                          nicModels:
                            additionalProperties:
                              enum:
                              - virtio
                              - e1000
                              - e1000e
                              - rtl8139
                              - vmxnet3
                              type: string
                            description: By interface, a model that the guest has a driver for.
                            maxProperties: 128
                            type: object
                        type: object
                      macAddresses:
                        additionalProperties:
                          maxLength: 1024
                          type: string
                        description: The addresses that an adopted VM came with, by interface.
                        maxProperties: 128
                        type: object
                      uuid:
                        description: The SMBIOS UUID.
                        maxLength: 36
                        nullable: true
                        type: string
                    type: object
                required:
                - backendName
                - machineID
                - machineName
                type: object
              sshKeys:
                description: The SSH keys that the guest is to have. Written by the controller.
                nullable: true
                properties:
                  defaultUser:
                    description: Whose the keys are that name no user, if the image's `osDistribution` tells.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be letters, digits and '_', and after the first also '-' and '.'
                      rule: self.matches(r'^[A-Za-z0-9_][-A-Za-z0-9_.]*$')
                  digests:
                    description: Fingerprints of the keys.
                    properties:
                      named:
                        description: Of the keys whose user is known.
                        maxLength: 64
                        type: string
                      unnamed:
                        description: Of those that go to whichever user is the image's default.
                        maxLength: 64
                        type: string
                    type: object
                  users:
                    description: The users that have keys, and then those that have had some.
                    items:
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be letters, digits and '_', and after the first also '-' and '.'
                        rule: self.matches(r'^[A-Za-z0-9_][-A-Za-z0-9_.]*$')
                    maxItems: 32
                    type: array
                type: object
              storage:
                description: The storage's name.
                maxLength: 128
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be letters, digits, '-', '_' and '.', starting with a letter or digit
                  rule: self.matches(r'^[A-Za-z0-9][-A-Za-z0-9_.]*$')
              storageClass:
                description: "For Cluster API's machines: the storage class of the disks that name no storage."
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              storageSelector:
                description: >-
                  A CEL expression over `name`, `type`, `shared`, `freeGiB` and `totalGiB`, which
                  picks the storage when the disk is made.
                maxLength: 1024
                minLength: 1
                nullable: true
                type: string
              tags:
                description: The VM's tags.
                items:
                  maxLength: 63
                  type: string
                  x-kubernetes-validations:
                  - message: must be letters, digits and '_', and after the first also '-', '+' and '.'
                    rule: self.matches(r'^[A-Za-z0-9_][-A-Za-z0-9_+.]*$')
                maxItems: 64
                type: array
              templateVmid:
                description: The template to clone, on any node.
                format: int32
                maximum: 999999999.0
                minimum: 100.0
                type: integer
              tpmEnabled:
                description: Gives the VM a TPM 2.0.
                type: boolean
              updatePolicy:
                description: How edits and drift reach the VM.
                properties:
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
                description: User data that is not secret. Placeholders are not replaced here.
                maxLength: 524288
                nullable: true
                type: string
              userDataSecretRef:
                description: >-
                  A Secret in this namespace that holds the user data. The default key is
                  `user-data`.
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
              vcpus:
                description: How many CPUs are plugged in. Setting it turns CPU hot-plug on.
                format: int32
                maximum: 512.0
                minimum: 1.0
                nullable: true
                type: integer
              vmName:
                description: >-
                  The name that the VM is given. Unset means `NAME.NAMESPACE`. It is found by its
                  mark, so it may be renamed later.
                maxLength: 253
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                  rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
              volumes:
                description: The VMVolumes to attach.
                items:
                  properties:
                    name:
                      description: The VMVolume, in this namespace.
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: "must be an object's name: lower-case letters, digits, '-' and '.'"
                        rule: self.matches(r'^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                    sizeGiB:
                      description: The size to make it, or to grow it to.
                      format: int32
                      maximum: 65536.0
                      minimum: 1.0
                      type: integer
                    storage:
                      additionalProperties:
                        maxLength: 1024
                        type: string
                      description: Where to make it, as in a storage class's `target`.
                      maxProperties: 128
                      type: object
                  required:
                  - name
                  - sizeGiB
                  - storage
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
            required:
            - cores
            - memoryMiB
            - nics
            - osDiskSizeGiB
            type: object
            x-kubernetes-validations:
            - message: set userData or userDataSecretRef, not both
              rule: "!has(self.userData) || !has(self.userDataSecretRef)"
            - message: set exactly one of storage and storageSelector, or storageClass
              rule: "has(self.storage) ? !has(self.storageSelector) : has(self.storageSelector) || has(self.storageClass)"
            - message: set templateVmid or imageRef
              rule: has(self.templateVmid) || has(self.imageRef)
            - message: vcpus must not be above sockets times cores
              rule: "!has(self.vcpus) || self.vcpus <= self.sockets * self.cores"
            - message: a data disk has the name of the OS disk; give each its own
              rule: "!has(self.dataDisks) || self.dataDisks.all(disk, disk.name != self.osDisk.name)"
          status:
            default: {}
            description: The VM as it was last seen.
            nullable: true
            properties:
              addressSource:
                description: Where the addresses come from.
                enum:
                - static
                - guestAgent
                - null
                nullable: true
                type: string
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
              baseline:
                additionalProperties:
                  maxLength: 1024
                  type: string
                description: >-
                  What the spec asked for when each field last agreed with the VM. It tells an
                  edit from drift.
                maxProperties: 512
                type: object
              claimID:
                description: The `banlieue.io/claim-id` of the claim that the VM's mark on the backend names.
                maxLength: 1024
                nullable: true
                type: string
              conditions:
                description: "`Ready`, `GuestReady`, `Synced`, `RestartRequired`, `HighlyAvailable`, `Firewalled`, `UserDataRemoved`, `Paused`, `BootstrapDataReady`, `AddressesHeld` and `Migrating`."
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
              earlierID:
                description: >-
                  The id in the mark of the VM to adopt, if an earlier object of this name made
                  that.
                maxLength: 1024
                nullable: true
                type: string
              failureDomain:
                description: The failure domain that the VM was found in.
                maxLength: 1024
                nullable: true
                type: string
              foundOn:
                description: Where the VM was found, when the Provider that the spec names does not have it.
                nullable: true
                properties:
                  failureDomain:
                    description: The failure domain there.
                    maxLength: 1024
                    type: string
                  providerName:
                    description: The Provider that has the VM, in the namespace of the one in the spec.
                    maxLength: 1024
                    type: string
                required:
                - failureDomain
                - providerName
                type: object
              guestInstalled:
                description: Whether the guest has given the `installed` marker.
                type: boolean
              hardware:
                description: The size that the hypervisor has.
                nullable: true
                properties:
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
                required:
                - cpus
                - memoryMiB
                type: object
              hostDevices:
                description: The host's devices that the VM has, which no other backend can give it.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              hotPlug:
                description: What the VM can take while it runs.
                properties:
                  cpus:
                    description: How far the CPUs can grow.
                    nullable: true
                    properties:
                      max:
                        description: The most that it can have. Unset if the hypervisor does not say.
                        format: int32
                        maximum: 2147483647
                        minimum: 0.0
                        nullable: true
                        type: integer
                      step:
                        description: It grows by multiples of this.
                        format: int32
                        maximum: 2147483647
                        minimum: 0.0
                        type: integer
                    required:
                    - step
                    type: object
                  disks:
                    description: Whether it takes a new disk on SCSI or virtio.
                    type: boolean
                  interfaces:
                    description: Whether it takes a new interface.
                    type: boolean
                  memoryMiB:
                    description: How far the memory can grow.
                    nullable: true
                    properties:
                      max:
                        description: The most that it can have. Unset if the hypervisor does not say.
                        format: int32
                        maximum: 2147483647
                        minimum: 0.0
                        nullable: true
                        type: integer
                      step:
                        description: It grows by multiples of this.
                        format: int32
                        maximum: 2147483647
                        minimum: 0.0
                        type: integer
                    required:
                    - step
                    type: object
                  volumes:
                    description: Whether it takes a volume, or a new disk that names no bus.
                    type: boolean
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
              migration:
                description: How the VM stands in a VirtualMachineMigration.
                nullable: true
                properties:
                  disksVersion:
                    description: For a source on standby, a value that changes if anything writes to its disks.
                    maxLength: 64
                    type: string
                  hardware:
                    description: What the guest knows of its hardware, for a VM on standby.
                    nullable: true
                    properties:
                      devices:
                        description: Those that the guest has drivers for.
                        properties:
                          bus:
                            description: A bus that the guest has a driver for.
                            enum:
                            - virtio
                            - scsi
                            - sata
                            - null
                            nullable: true
                            type: string
                          nicModels:
                            additionalProperties:
                              enum:
                              - virtio
                              - e1000
                              - e1000e
                              - rtl8139
                              - vmxnet3
                              type: string
                            description: By interface, a model that the guest has a driver for.
                            maxProperties: 128
                            type: object
                        type: object
                      macAddresses:
                        additionalProperties:
                          maxLength: 1024
                          type: string
                        description: The addresses that an adopted VM came with, by interface.
                        maxProperties: 128
                        type: object
                      uuid:
                        description: The SMBIOS UUID.
                        maxLength: 36
                        nullable: true
                        type: string
                    type: object
                  id:
                    description: The migration that this is about.
                    maxLength: 1024
                    type: string
                  message:
                    description: Why the step is refused.
                    maxLength: 4096
                    type: string
                  otherFailureDomain:
                    description: Where the VM's other copy is.
                    maxLength: 1024
                    type: string
                  state:
                    description: "`Standby`: the VM is whole and off, and cannot start by itself. `Active`: it is the copy that may run."
                    enum:
                    - Standby
                    - Active
                    - Refused
                    type: string
                required:
                - id
                - state
                type: object
              move:
                description: The last move.
                nullable: true
                properties:
                  failureDomain:
                    description: Its target.
                    maxLength: 1024
                    type: string
                  failures:
                    description: How many moves in a row have failed.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  givenUp:
                    description: >-
                      The `id` of a move that was ended while its source was fenced, and that the
                      source has yet to forget.
                    maxLength: 1024
                    nullable: true
                    type: string
                  id:
                    description: The move's `id`.
                    maxLength: 1024
                    type: string
                  intent:
                    description: >-
                      After arriving on another Provider, the new value of the annotation
                      `banlieue.io/intent`.
                    maxLength: 1024
                    nullable: true
                    type: string
                  message:
                    description: How far it is, or why it failed.
                    maxLength: 4096
                    type: string
                  phase:
                    description: "`Arrived`: the target holds the VM and the source is clean. `Failed`: the other way round."
                    enum:
                    - AwaitingRestart
                    - Moving
                    - Arrived
                    - Failed
                    type: string
                  refusedBy:
                    description: >-
                      The failure domains that the VM has failed to reach since it last arrived, the
                      latest last.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 256
                    type: array
                  since:
                    description: When the phase began.
                    format: date-time
                    type: string
                  task:
                    description: The backend's task.
                    maxLength: 1024
                    nullable: true
                    type: string
                required:
                - failureDomain
                - id
                - message
                - phase
                - since
                type: object
              node:
                description: The node that it is on.
                maxLength: 1024
                nullable: true
                type: string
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
              state:
                description: What `Ready` says, in the terms that the controller acts on.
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
              tpmAttached:
                description: Whether the VM has the TPM that was asked for.
                nullable: true
                type: boolean
              unclaimedSnapshots:
                description: >-
                  The snapshots that banlieue took of the VM and that have no
                  VirtualMachineSnapshot, by their names on the backend.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              vmid:
                description: The VM's VMID.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: ProxmoxMachine
        type: object
    selectableFields:
    - jsonPath: .spec.providerRef.name
    served: true
    storage: true
    subresources:
      status: {}
