# Cluster API rolls machines when their template is swapped, and would not notice an edit. Its
# topology controller finds out whether to swap by a dry run of the edit.
matchConstraints:
  resourceRules:
    - apiGroups: [infrastructure.banlieue.io]
      apiVersions: [v1alpha1]
      operations: [UPDATE]
      resources: {{ include "banlieue.resources" (list $ "machinetemplates" "clustertemplates") }}
matchConditions:
  - name: not-a-topology-dry-run
    expression: "!(request.?dryRun.orValue(false) && object.metadata.?annotations[?'topology.cluster.x-k8s.io/dry-run'].hasValue())"
validations:
  - expression: dyn(object.spec).template.spec == dyn(oldObject.spec).template.spec
    message: spec.template.spec cannot be changed; create a template under a new name, and refer to that
