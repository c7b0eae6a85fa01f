{{- if hasKey .Values.files "exeat.yaml" }}
{{- fail "files may not hold exeat.yaml; write its content under config" }}
{{- end }}
{{- range $name := list "redis" "postgres" "vault" }}
{{- $file := (get $.Values $name).caFile }}
{{- if and $file (not (hasKey $.Values.files $file)) }}
{{- fail (printf "%s.caFile is %s, which is not a name under files" $name $file) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "exeat.metadata" (list . "config") | nindent 2 }}
data:
  exeat.yaml: | {{- include "exeat.config" . | nindent 4 }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
