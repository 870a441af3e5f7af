apiVersion: banlieue.io/v1alpha1
kind: VMClass
metadata:
  name: small
spec:
  firmware: bios
  hardware:
    cpus: 1
    memoryMiB: 768
    disks:
      - name: os
        sizeGiB: 4
        storageClass: standard
  network:
    interfaces:
      - name: eth0
        networkClass: lan
        ipam: {} # DHCP
