{{/* What every resource's name starts with. */}}
{{- define "exeat.name" -}}
{{- ternary .Release.Name (printf "%s-exeat" .Release.Name) (contains "exeat" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{/* The rest take (list $ COMPONENT). */}}
{{- define "exeat.component" -}}
{{ include "exeat.name" (first .) }}-{{ last . }}
{{- end -}}

{{/* For what is not namespaced, or lies in another namespace. */}}
{{- define "exeat.global" -}}
{{ include "exeat.component" . }}.{{ (first .).Release.Namespace }}
{{- end -}}

{{- define "exeat.host" -}}
{{ include "exeat.global" . }}.svc.{{ (first .).Values.clusterDomain }}
{{- end -}}

{{- define "exeat.tlsSecret" -}}
{{ (first .).Values.tls.existingSecret | default (printf "%s-tls" (include "exeat.component" .)) }}
{{- end -}}

{{- define "exeat.selector" -}}
app.kubernetes.io/name: exeat
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "exeat.labels" -}}
{{ include "exeat.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "exeat.metadata" -}}
name: {{ include "exeat.component" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "exeat.labels" . | nindent 2 }}
{{- end -}}

{{- define "exeat.audience" -}}
{{ dig "kubernetes" "audience" "exeat-broker" .Values.config }}
{{- end -}}

{{- define "exeat.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* Not empty when the broker has Redis and PostgreSQL. */}}
{{- define "exeat.fleet" -}}
{{- $redis := or .Values.redis.url .Values.redis.sentinels -}}
{{- if ne (empty $redis) (empty .Values.postgres.url) -}}
{{- fail "a fleet needs both redis and postgres; set both, or neither for the embedded stores" -}}
{{- end -}}
{{- if $redis }}true{{ end -}}
{{- end -}}

{{- define "exeat.brokerReplicas" -}}
{{- $fleet := include "exeat.fleet" . -}}
{{- $replicas := .Values.broker.replicas | default (ternary 1 2 (empty $fleet)) | int -}}
{{- if and (not $fleet) (gt $replicas 1) -}}
{{- fail "on the embedded stores each replica would have budgets of its own; set redis and postgres, or broker.replicas=1" -}}
{{- end -}}
{{- $replicas -}}
{{- end -}}
