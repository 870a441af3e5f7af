# The libvirt host that the provider itself runs on. For one elsewhere, see docs/libvirt.md.
apiVersion: banlieue.io/v1alpha1
kind: Provider
metadata:
  name: kvm
spec:
  providerClassRef:
    name: libvirt
  connection:
    endpoint: qemu:///system
  capabilities:
    storageClasses:
      - name: standard
        target:
          pool: default
    networkClasses:
      - name: lan
        target:
          network: default
