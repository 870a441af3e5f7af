{{- define "banlieue.monitoringMetadata" -}}
name: banlieue
namespace: {{ .Release.Namespace }}
labels:
  {{- include "banlieue.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: banlieue-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{- include "banlieue.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: banlieue
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "banlieue.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: banlieue
  podTargetLabels: [app.kubernetes.io/component, app.kubernetes.io/instance]
  endpoints:
    - port: metrics
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "banlieue.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "banlieue.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  banlieue.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
