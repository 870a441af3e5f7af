{{- range $name := include "banlieue.roles" . | splitList " " }}
{{- $role := get $.Values $name }}
{{- $selector := dict "app.kubernetes.io/name" "banlieue" "app.kubernetes.io/component" $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banlieue-{{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "banlieue.labels" $ | nindent 4 }}
spec:
  replicas: {{ $role.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge (dict) $selector ($role.podLabels | default dict) | toJson }}
      {{- with $role.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: banlieue-{{ $name }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
      {{- include "banlieue.pod" (list $ $role) | nindent 6 }}
          args:
            - {{ $name }}
            - {{ printf "--log-level=%s" $.Values.logging.level | quote }}
            - --log-format={{ $.Values.logging.format }}
            {{- with $.Values.tracing.otlpEndpoint }}
            - {{ printf "--otlp-endpoint=%s" . | quote }}
            {{- end }}
            {{- with $role.watchFilter }}
            - {{ printf "--watch-filter=%s" . | quote }}
            {{- end }}
            {{- with $role.build }}
            - {{ printf "--build-namespace=%s" .namespace | quote }}
            - {{ printf "--build-importer-image=%s" .importerImage | quote }}
            {{- range $key, $value := .nodeSelector }}
            - {{ printf "--build-node-selector=%s=%s" $key $value | quote }}
            {{- end }}
            {{- range .tolerations }}
            - {{ printf "--build-toleration=%s" . | quote }}
            {{- end }}
            {{- range .pullSecrets }}
            - {{ printf "--build-importer-image-pull-secret=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- if ne $name "controller" }}
            - {{ printf "--provider-image=%s" (include "banlieue.image" $) | quote }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8080}
          {{- range $probe, $path := dict "livenessProbe" "/livez" "readinessProbe" "/readyz" }}
          {{ $probe }}:
            httpGet: {path: {{ $path }}, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 6
          {{- end }}
{{- if gt (int $role.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: banlieue-{{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "banlieue.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- end }}
