{{- $image := dict "repository" .Values.image.repository "tag" (include "banlieue.tag" .) "pullPolicy" .Values.image.pullPolicy }}
{{- with .Values.image.digest }}{{ $_ := set $image "digest" . }}{{ end }}
{{- range .Values.image.pullSecrets }}
{{- $_ := set $image "pullSecrets" (append (get $image "pullSecrets" | default list) (dict "name" .)) }}
{{- end }}
{{- range $name, $spec := .Values.providerClasses }}
{{- if $spec }}
{{- $defaults := deepCopy (dict "image" $image "logging" $.Values.logging) }}
{{- with $.Values.env }}{{ $_ := set $defaults "env" . }}{{ end }}
{{- /* The chart's digest would override a class's own repository or tag. */}}
{{- if or (dig "image" "repository" "" $spec) (dig "image" "tag" "" $spec) }}{{ $_ := unset $defaults.image "digest" }}{{ end }}
---
apiVersion: banlieue.io/v1alpha1
kind: ProviderClass
metadata:
  name: {{ $name | quote }}
  labels: {{- include "banlieue.labels" $ | nindent 4 }}
spec: {{- mergeOverwrite $defaults $spec | toYaml | nindent 2 }}
{{- end }}
{{- end }}
