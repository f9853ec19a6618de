{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "crossmix.labels" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "crossmix.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 10s
      relabelings: [{targetLabel: job, replacement: crossmix}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboards
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  {{- range list "site" .Values.role | uniq }}
  crossmix-{{ . }}.json: {{ $.Files.Get (print "files/" . ".json") | toJson }}
  {{- end }}
{{- end }}
