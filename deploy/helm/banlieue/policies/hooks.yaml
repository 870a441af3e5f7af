# The controller creates a hook's Job, which can use any ServiceAccount and Secret of the namespace.
matchConstraints:
  resourceRules:
    - apiGroups: [banlieue.io]
      apiVersions: [v1alpha1]
      operations: [CREATE, UPDATE]
      resources: [virtualmachines, virtualmachinepools, virtualmachinesets]
variables:
  - name: new
    expression: "dyn(object.spec).?template.?spec.orValue(dyn(object.spec)).?hooks.orValue({})"
  - name: old
    expression: "oldObject == null ? dyn({}) : dyn(oldObject.spec).?template.?spec.orValue(dyn(oldObject.spec)).?hooks.orValue({})"
validations:
  - expression: >-
      ['postCreate', 'preDelete'].all(name, !(name in variables.new) || name in variables.old && variables.new[name] == variables.old[name])
        || authorizer.group('batch').resource('jobs').namespace(request.namespace).check('create').allowed()
    message: to add or change a hook, you must be allowed to create Jobs in the namespace
    reason: Forbidden
