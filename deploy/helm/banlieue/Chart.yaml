apiVersion: v2
name: banlieue
description: Runs Kubernetes VirtualMachines on the hypervisors you already own
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
