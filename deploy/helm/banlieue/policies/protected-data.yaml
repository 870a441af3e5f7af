# Deleting a namespace deletes every object in it, and would take a protected VM's data from under it.
matchConstraints:
  resourceRules:
    - apiGroups: [banlieue.io]
      apiVersions: [v1alpha1]
      operations: [DELETE]
      resources: [virtualmachinesnapshots, vmvolumes]
matchConditions:
  - name: is-protected
    expression: oldObject.metadata.?annotations[?'banlieue.io/protected-by'].hasValue()
validations:
  - expression: "!has(namespaceObject.metadata.deletionTimestamp)"
    messageExpression: >-
      oldObject.metadata.name + ' belongs to the protected VirtualMachine ' + oldObject.metadata.annotations['banlieue.io/protected-by']
        + '; set its spec.deletionProtection to false first'
    reason: Forbidden
