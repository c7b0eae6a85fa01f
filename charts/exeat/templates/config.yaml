{{- if hasKey .Values.files "exeat.yaml" }}
{{- fail "files may not hold exeat.yaml; write its content under config" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "exeat.metadata" (list . "config") | nindent 2 }}
data:
  exeat.yaml: | {{- include "exeat.config" . | nindent 4 }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
