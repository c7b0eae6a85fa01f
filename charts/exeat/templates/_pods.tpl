{{/* What the three Deployments' pods share. Takes (list $ COMPONENT). */}}
{{- define "exeat.podMetadata" -}}
{{- $ := first . -}}
labels: {{- include "exeat.labels" . | nindent 2 }}
annotations:
  checksum/config: {{ list (include "exeat.config" $) $.Values.files | toJson | sha256sum | quote }}
  {{- with (get $.Values (last .)).podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{- define "exeat.podSpec" -}}
{{- $ := first . -}}
{{- $values := get $.Values (last .) -}}
serviceAccountName: {{ include "exeat.component" . }}
# A Service called exeat-broker would otherwise fill the environment with EXEAT_BROKER_ variables.
enableServiceLinks: false
terminationGracePeriodSeconds: 45
securityContext:
  runAsNonRoot: true
  runAsUser: 15001
  runAsGroup: 15001
  fsGroup: 15001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "exeat.selector" . | nindent 8 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "exeat.container" -}}
image: {{ include "exeat.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# Until the Service has stopped sending new connections here.
lifecycle:
  preStop:
    sleep: {seconds: 3}
{{- end -}}

{{/* Takes (list PORT SCHEME READINESS_PATH). */}}
{{- define "exeat.probes" -}}
{{- $where := printf "port: %s, scheme: %s" (index . 0) (index . 1) -}}
startupProbe:
  httpGet: {path: /healthz, {{ $where }}}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {path: {{ last . }}, {{ $where }}}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /healthz, {{ $where }}}
  timeoutSeconds: 3
  failureThreshold: 6
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "exeat.tlsVolume" -}}
- name: tls
  secret: {secretName: {{ include "exeat.tlsSecret" . | quote }}, defaultMode: 288}  # 0440
{{- end -}}

{{- define "exeat.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "exeat.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "exeat.selector" . | nindent 6 }}
{{- end -}}
