{{- if eq .Values.role "site" }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.site.gpu }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (int (default 1 .Values.site.gpuCount)))) }}
{{- end }}
{{ include "crossmix.deployment" . }}
      initContainers:
        - name: join
          {{- include "crossmix.container" . | nindent 10 }}
          args:
            - crossmix
            - site
            - join
            - /config/invitation.toml
            - --out=request.toml
            - {{ required "Set site.fingerprint to the one that the coordinator read out." .Values.site.fingerprint | print "--fingerprint=" | quote }}
      containers:
        - name: site
          {{- include "crossmix.container" . | nindent 10 }}
          resources: {{ toJson $resources }}
          {{- if .Values.monitoring.enabled }}
          args: [crossmix, site, run, --metrics-port=9477]
          ports: [{name: metrics, containerPort: 9477}]
          {{- end }}
          readinessProbe: {{- include "crossmix.probe" (list "crossmix" "site" "health") | nindent 12 }}
          livenessProbe: {{- include "crossmix.probe" (list "crossmix" "site" "health" "--liveness") | nindent 12 }}
            initialDelaySeconds: 120
{{- end }}
