# Any cloud image with cloud-init serves. Put its file in one of the Provider's pools.
apiVersion: banlieue.io/v1alpha1
kind: VMImage
metadata:
  name: debian-12
spec:
  osFamily: linux
  osDistribution: debian
  osVersion: "12"
  architecture: amd64
  sources:
    - providerClass: libvirt
      kind: BackingFile
      ref: /var/lib/libvirt/images/debian.qcow2
