# Adds each VM to the HAProxy backend `web`, and removes it before it is destroyed. HAProxy 2.6 or later needs
# `stats socket ipv4@ADDRESS:9999 level admin`, on an address that only these pods can reach.
apiVersion: banlieue.io/v1alpha1
kind: VirtualMachineSet
metadata:
  name: web
spec:
  replicas: 2
  template:
    spec:
      classRef: {name: small}
      imageRef: {name: debian-12}
      hooks:
        postCreate:
          image: busybox:1.37
          runAsUser: 65532
          env: {HAPROXY: haproxy.example}
          command:
            - sh
            - -c
            - |
              ask() { echo "$1" | nc "$HAPROXY" 9999; }
              ask "add server web/$VM_NAME $VM_ADDRESS:80; enable server web/$VM_NAME"
              ask "show servers state web" | grep " $VM_NAME $VM_ADDRESS "
        preDelete:
          image: busybox:1.37
          runAsUser: 65532
          env: {HAPROXY: haproxy.example}
          command:
            - sh
            - -c
            - |
              ask() { echo "$1" | nc "$HAPROXY" 9999; }
              ask "disable server web/$VM_NAME; shutdown sessions server web/$VM_NAME; del server web/$VM_NAME"
              ask "get weight web/$VM_NAME" | grep "No such server"
