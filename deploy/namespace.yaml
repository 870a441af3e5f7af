apiVersion: v1
kind: Namespace
metadata:
  name: banlieue-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
