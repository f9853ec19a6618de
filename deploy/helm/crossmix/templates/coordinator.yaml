{{- if eq .Values.role "coordinator" }}
{{ include "crossmix.deployment" . }}
      initContainers:
        - name: init
          {{- include "crossmix.container" . | nindent 10 }}
          args:
            - crossmix
            - coordinator
            - init
            - {{ required "Set coordinator.host to the name or address that sites will call." .Values.coordinator.host | quote }}
            - --port={{ .Values.coordinator.port }}
            - --listen-port=8443
      containers:
        - name: coordinator
          {{- include "crossmix.container" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          ports: [{name: gateway, containerPort: 8443}]
          readinessProbe: {{- include "crossmix.probe" (list "crossmix" "coordinator" "health") | nindent 12 }}
          livenessProbe: {{- include "crossmix.probe" (list "crossmix" "coordinator" "health") | nindent 12 }}
            initialDelaySeconds: 120
        {{- if .Values.monitoring.enabled }}
        - name: monitor
          {{- include "crossmix.container" . | nindent 10 }}
          args: [crossmix, coordinator, monitor]
          ports: [{name: metrics, containerPort: 9477}]
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "crossmix.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.coordinator.service.annotations }}
spec:
  type: {{ .Values.coordinator.service.type }}
  selector: {{- include "crossmix.selector" . | nindent 4 }}
  ports: [{name: gateway, port: {{ .Values.coordinator.port }}, targetPort: gateway}]
{{- end }}
