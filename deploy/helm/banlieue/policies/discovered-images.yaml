# Two hypervisors may each have a template of one name, and applying a VMImage replaces its sources.
matchConstraints:
  resourceRules:
    - apiGroups: [banlieue.io]
      apiVersions: [v1alpha1]
      operations: [UPDATE]
      resources: [vmimages]
matchConditions:
  - name: comes-from-another-hypervisor
    expression: >-
      object.metadata.?annotations[?'banlieue.io/discovered-from'].hasValue()
        && object.metadata.?annotations[?'banlieue.io/discovered-from'] != oldObject.metadata.?annotations[?'banlieue.io/discovered-from']
validations:
  - expression: oldObject.spec.sources.all(source, source in object.spec.sources)
    message: >-
      an image of this name exists, and would lose a source; rename yours, or run banlieue discover again
      with access to this cluster, so that it chooses a free name
