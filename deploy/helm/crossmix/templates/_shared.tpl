{{- define "crossmix.labels" -}}
app.kubernetes.io/name: crossmix
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "crossmix.selector" -}}
{{ include "crossmix.labels" . }}
app.kubernetes.io/component: {{ .Values.role }}
{{- end }}

{{- define "crossmix.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: 60
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.site.scansGroup }}
  supplementalGroups: [{{ int64 . }}]
  {{- end }}
volumes:
  - {name: state, persistentVolumeClaim: {claimName: {{ .Release.Name }}-state}}
  - {name: tmp, emptyDir: {}}
  - {name: config, configMap: {name: {{ .Release.Name }}}}
  {{- if eq .Values.role "site" }}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ default "2Gi" .Values.site.sharedMemory }}}}
  - name: scans
    persistentVolumeClaim:
      claimName: {{ required "Set site.scansClaim to the claim that holds the scans." .Values.site.scansClaim | quote }}
      readOnly: true
  {{- end }}
{{- end }}

{{- define "crossmix.container" -}}
image: {{ required "Set image to the one that you built and pushed." .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: state, mountPath: /state}
  - {name: tmp, mountPath: /tmp}
  - {name: config, mountPath: /config, readOnly: true}
  {{- if eq .Values.role "site" }}
  - {name: shm, mountPath: /dev/shm}
  - {name: scans, mountPath: /scans, readOnly: true}
  {{- end }}
env:
  - {name: CROSSMIX_METRICS_HOST, value: 0.0.0.0}
  - {name: CROSSMIX_DEVICE, value: {{ and (eq .Values.role "site") .Values.site.gpu | ternary "cuda" "cpu" }}}
  {{- range $name, $value := .Values.env }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
  {{- end }}
{{- end }}

{{- define "crossmix.probe" -}}
exec: {command: {{ toJson . }}}
periodSeconds: 30
timeoutSeconds: 25
{{- end }}

{{/* One pod, since two must never share the volume. */}}
{{- define "crossmix.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "crossmix.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "crossmix.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "crossmix.selector" . | nindent 8 }}
      annotations:
        checksum/invitation: {{ sha256sum .Values.site.invitation }}
    spec:
      {{- include "crossmix.pod" . | nindent 6 }}
{{- end }}
