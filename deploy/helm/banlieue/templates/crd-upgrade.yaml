{{- define "banlieue.hook" -}}
name: banlieue-install-crds
labels: {{- include "banlieue.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.crds.upgrade }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "banlieue.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "banlieue.hook" . | nindent 2 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: {{ include "banlieue.crdNames" . }}
    verbs: [create, patch, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "banlieue.hook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: banlieue-install-crds}
subjects:
  - {kind: ServiceAccount, name: banlieue-install-crds, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "banlieue.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: banlieue-install-crds
      {{- include "banlieue.pod" (list . .Values.operator) | nindent 6 }}
          args: [install-crds]
{{- end }}
