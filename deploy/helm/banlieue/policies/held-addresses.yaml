# A claim that goes with its namespace or its owner frees an address that a VM still has. The garbage
# collector is known by its precondition, which kubectl does not send.
matchConstraints:
  resourceRules:
    - apiGroups: [ipam.cluster.x-k8s.io]
      apiVersions: ["*"]
      operations: [DELETE]
      resources: [ipaddressclaims]
matchConditions:
  - name: is-protected
    expression: >-
      oldObject.metadata.?annotations[?'banlieue.io/protected-by'].hasValue()
        && !oldObject.metadata.?annotations[?'clusterctl.cluster.x-k8s.io/delete-for-move'].hasValue()
validations:
  - expression: "!has(namespaceObject.metadata.deletionTimestamp) && !has(request.options.preconditions)"
    messageExpression: >-
      oldObject.metadata.name + ' is deleted once the VM of ' + oldObject.metadata.annotations['banlieue.io/protected-by']
        + ' is gone; to free the address sooner, remove the annotation banlieue.io/protected-by'
    reason: Forbidden
