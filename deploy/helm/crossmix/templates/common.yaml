{{- if not (has .Values.role (list "site" "coordinator")) }}
{{- fail "Set role to site or coordinator." }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-state
  labels: {{- include "crossmix.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ .Values.state.size }}}}
  {{- with .Values.state.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "crossmix.labels" . | nindent 4 }}
data:
  {{- if eq .Values.role "site" }}
  invitation.toml: {{ required "Give the invitation with --set-file site.invitation=FILE." .Values.site.invitation | toJson }}
  {{- else }}
  study.toml: {{ toJson .Values.coordinator.study }}
  {{- end }}
---
# Nothing comes in, but sites to the gateway and Prometheus to the metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "crossmix.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "crossmix.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq .Values.role "coordinator" }}
    - ports: [{port: 8443}]
    {{- end }}
    {{- if .Values.monitoring.enabled }}
    - ports: [{port: 9477}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.monitoring.namespace }}}
    {{- end }}
