apiVersion: v1
kind: ConfigMap
metadata:
  name: hello
data:
  user-data: |
    #cloud-config
    manage_etc_hosts: true
    users:
      - name: demo
        shell: /bin/bash
        sudo: ALL=(ALL) NOPASSWD:ALL
        # ssh_authorized_keys: [ssh-ed25519 AAAA...]
    write_files:
      - path: /etc/motd
        content: |
          This is ${VM_NAME}, made by banlieue.
---
apiVersion: banlieue.io/v1alpha1
kind: VirtualMachine
metadata:
  name: hello
spec:
  classRef:
    name: small
  imageRef:
    name: debian-12
  userData:
    configMapRef:
      name: hello
