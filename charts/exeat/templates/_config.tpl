{{/* The broker's and the webhook's exeat.yaml: `config`, and what the chart knows. */}}
{{- define "exeat.config" -}}
{{- $config := merge (deepCopy .Values.config) (dict "version" 1 "project" .Release.Name) -}}
{{- $_ := mergeOverwrite $config (include "exeat.wiring" . | fromYaml) -}}
{{- $broker := printf "https://%s:8443" (include "exeat.host" (list . "broker")) -}}
{{- $_ = merge $config (dict "service" (dict "url" $broker)) -}}
{{- if .Values.gateway.enabled -}}
  {{- $_ = merge $config (dict "gateway" (dict "url" $config.kubernetes.gateway.url)) -}}
  {{- $account := printf "%s/%s" .Release.Namespace (include "exeat.component" (list . "gateway")) -}}
  {{- $rule := dict "service_accounts" (list $account) "agents" "*" "gateway" true -}}
  {{- $_ = set $config "identities" (append ($config.identities | default list) $rule) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{- define "exeat.wiring" -}}
service:
  listen: 0.0.0.0:8443
  tls: {cert_file: /etc/exeat/tls/tls.crt, key_file: /etc/exeat/tls/tls.key}
  keys: /etc/exeat/keys
  token_review: {audience: {{ include "exeat.audience" $ | quote }}}
kubernetes:
  image: {{ include "exeat.image" $ | quote }}
  image_pull_secrets: {{ toJson $.Values.image.pullSecrets }}
  broker_url: https://{{ include "exeat.host" (list $ "broker") }}:8443
  ca_file: /etc/exeat/tls/ca.crt
  {{- if $.Values.gateway.enabled }}
  gateway:
    url: https://{{ include "exeat.host" (list $ "gateway") }}:8443
    exchange_url: https://{{ include "exeat.host" (list $ "gateway") }}:8444
    namespace: {{ $.Release.Namespace | quote }}
    labels: {{- include "exeat.selector" (list $ "gateway") | nindent 6 }}
  {{- end }}
{{- if include "exeat.fleet" $ }}
stores:
  {{- range $name := list "redis" "postgres" }}
  {{- $store := get $.Values $name }}
  {{ $name }}:
    {{- range $key := list "url" "sentinels" "master" }}
    {{- with get $store $key }}
    {{- if regexMatch "://[^/@\"]*:[^/@\"]*@|[?&]password=" (toRawJson .) }}
    {{- fail (printf "%s.%s holds a password, which would be stored in a ConfigMap; use %s.existingSecret" $name $key $name) }}
    {{- end }}
    {{ $key }}: {{ toJson . }}
    {{- end }}
    {{- end }}
    {{- if $store.existingSecret }}
    password: file:/etc/exeat/{{ $name }}/password
    {{- end }}
    {{- with $store.caFile }}
    ca_file: {{ quote . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}
