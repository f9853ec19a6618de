{{- if and (eq .Values.role "coordinator") .Values.coordinator.study }}
apiVersion: batch/v1
kind: Job
metadata:
  # A job cannot be changed, so each upgrade replaces it. The new one resumes the run.
  name: {{ .Release.Name }}-train-{{ .Release.Revision }}
  labels: {{- include "crossmix.labels" . | nindent 4 }}
spec:
  podFailurePolicy:
    rules:
      # `crossmix coordinator stop`
      - {action: FailJob, onExitCodes: {operator: In, values: [3]}}
  template:
    metadata:
      labels: {{- include "crossmix.labels" . | nindent 8 }}
    spec:
      {{- include "crossmix.pod" . | nindent 6 }}
      restartPolicy: Never
      # It reaches the SuperLink through a socket on the volume.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "crossmix.selector" . | nindent 18 }}
      containers:
        - name: train
          {{- include "crossmix.container" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          args:
            - crossmix
            - coordinator
            - train
            - --config=/config/study.toml
            - {{ print "--out=runs/" .Values.coordinator.run | quote }}
{{- end }}
