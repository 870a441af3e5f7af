# Naming a Secret hands it to a guest or an endpoint that the writer controls.
matchConstraints:
  resourceRules:
    - apiGroups: [banlieue.io]
      apiVersions: [v1alpha1]
      operations: [CREATE, UPDATE]
      resources: [virtualmachines, virtualmachinepools, virtualmachinesets, providers, vmbackuplocations, vmvolumes]
    - apiGroups: [infrastructure.banlieue.io]
      apiVersions: [v1alpha1]
      operations: [CREATE, UPDATE]
      resources: {{ include "banlieue.resources" (list $ "machines" "machinetemplates") }}
matchConditions:
  - name: spec-changes
    expression: oldObject == null || object.spec != oldObject.spec
  # A shared provider writes the providerID, and is given a copy in place of the right to the Secret.
  - name: not-a-shared-machine-that-keeps-its-secret
    expression: >-
      oldObject == null || !dyn(oldObject.spec).?providerRef.?namespace.hasValue()
        || dyn(object.spec).?providerRef != dyn(oldObject.spec).?providerRef
        || dyn(object.spec).?userDataSecretRef != dyn(oldObject.spec).?userDataSecretRef
variables:
  - name: spec
    expression: "request.kind.kind.matches('(Pool|Set|Template)$') ? dyn(object.spec).template.spec : dyn(object.spec)"
  # Where the object has a secretRef or a configMapRef. A machine's userData is plain text.
  - name: source
    expression: >-
      request.kind.group == 'banlieue.io'
        ? variables.spec.?userData.orValue(variables.spec.?connection.?caBundle.orValue({})) : dyn({})
  - name: secrets
    expression: >-
      [variables.source.?secretRef.?name, variables.spec.?userDataSecretRef.?name, variables.spec.?connection.?credentialsRef.?name,
        variables.spec.?s3.?credentialsRef.?name, variables.spec.?encryptionKeyRef.?name]
        .filter(name, name.hasValue()).map(name, string(name.value()))
  - name: keys
    expression: >-
      request.kind.group == 'banlieue.io' ? variables.spec.?sshKeys.orValue([]).map(source, string(source.secretRef.name)) : []
  - name: unreadableSecrets
    expression: >-
      variables.secrets.filter(name, !authorizer.group('').resource('secrets').namespace(request.namespace).name(name).check('get').allowed())
  - name: configMap
    expression: string(variables.source.?configMapRef.?name.orValue(''))
validations:
  - expression: size(variables.unreadableSecrets) == 0
    messageExpression: "'you must be allowed to get each Secret that the object names: ' + variables.secrets.join(', ')"
    reason: Forbidden
  - expression: >-
      variables.configMap == ''
        || authorizer.group('').resource('configmaps').namespace(request.namespace).name(variables.configMap).check('get').allowed()
    messageExpression: "'you must be allowed to get the ConfigMap that the object names: ' + variables.configMap"
    reason: Forbidden
  # The disks of a clone, or a volume with a source, hold the user data that its original was given, from whichever Secret.
  - expression: >-
      request.kind.group != 'banlieue.io' || !variables.spec.?source.hasValue()
        || authorizer.group('').resource('secrets').namespace(request.namespace).check('get').allowed()
    message: you must be allowed to get the namespace's Secrets, since a clone's disks hold its original's user data
    reason: Forbidden
  - expression: >-
      request.kind.kind != 'Provider' || size(variables.spec.?fencing.orValue([])) == 0
        || authorizer.group('').resource('secrets').namespace(request.namespace).check('get').allowed()
    message: you must be allowed to get the namespace's Secrets, since fencing sends them to the BMCs that you name
    reason: Forbidden
  # One expression may ask the authorizer only twice, so each entry of sshKeys has its own.
  {{- range $index := until 16 }}
  - expression: >-
      size(variables.keys) <= {{ $index }}
        || authorizer.group('').resource('secrets').namespace(request.namespace).name(variables.keys[{{ $index }}]).check('get').allowed()
    messageExpression: "'you must be allowed to get each Secret that sshKeys names: ' + variables.keys[{{ $index }}]"
    reason: Forbidden
  {{- end }}
