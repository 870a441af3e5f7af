matchConstraints:
  resourceRules:
    - apiGroups: [banlieue.io]
      apiVersions: [v1alpha1]
      operations: [CREATE, UPDATE]
      resources: [providerclasses]
variables:
  - name: rules
    expression: object.spec.?additionalRules.orValue([])
validations:
  - expression: >-
      variables.rules.all(rule, !(rule.?apiGroups.orValue([]) + rule.?resources.orValue([]) + rule.verbs
        + rule.?nonResourceURLs.orValue([])).exists(word, word.contains('*')))
    message: spec.additionalRules cannot have a wildcard; name each group, resource and verb
  - expression: variables.rules.all(rule, !('secrets' in rule.?resources.orValue([])))
    message: spec.additionalRules cannot cover secrets
  - expression: variables.rules.all(rule, !rule.verbs.exists(verb, verb in ['escalate', 'bind', 'impersonate']))
    message: spec.additionalRules cannot grant escalate, bind or impersonate
  - expression: "!object.spec.?workloadNamespace.orValue('').startsWith('kube-')"
    message: spec.workloadNamespace cannot be one of Kubernetes' own namespaces
