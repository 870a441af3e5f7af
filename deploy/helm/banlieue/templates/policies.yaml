{{- if .Values.admissionPolicies.enabled }}
{{- range $path, $_ := .Files.Glob "policies/*.yaml" }}
{{- $name := printf "%s.banlieue.io" (base $path | trimSuffix ".yaml") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "banlieue.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  {{- tpl ($.Files.Get $path) $ | trim | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "banlieue.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
