# A provider may patch an image's status, but only the row of the Provider whose status it writes.
matchConstraints:
  resourceRules:
    - apiGroups: [banlieue.io]
      apiVersions: [v1alpha1]
      operations: [UPDATE]
      resources: [vmimages/status]
matchConditions:
  - name: may-not-replace-the-whole-status
    expression: "!authorizer.requestResource.check('update').allowed()"
variables:
  - name: before
    expression: oldObject.?status.?perProvider.orValue([])
  - name: after
    expression: object.?status.?perProvider.orValue([])
  - name: touched
    expression: >-
      variables.after.filter(row, !(row in variables.before)) + variables.before.filter(row, !(row in variables.after))
validations:
  - expression: >-
      size(variables.touched) == 0 || (
        variables.touched.all(row, row.providerName == variables.touched[0].providerName
          && row.providerNamespace == variables.touched[0].providerNamespace)
        && authorizer.group('banlieue.io').resource('providers').subresource('status')
          .namespace(variables.touched[0].providerNamespace).name(variables.touched[0].providerName).check('patch').allowed())
    message: a provider may write only its own row of status.perProvider
    reason: Forbidden
  - expression: >-
      object.?status.?conditions == oldObject.?status.?conditions
        && object.?status.?buildArtifact == oldObject.?status.?buildArtifact
        && object.?status.?observedGeneration == oldObject.?status.?observedGeneration
    message: a provider may write only its own row of status.perProvider
    reason: Forbidden
