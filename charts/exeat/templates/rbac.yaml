{{- range list "broker" "webhook" (ternary "gateway" "" .Values.gateway.enabled) | compact }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "exeat.metadata" (list $ .) | nindent 2 }}
{{- end }}
{{- range list "broker" "webhook" }}
{{- $it := list $ . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "exeat.global" $it }}
  labels: {{- include "exeat.labels" $it | nindent 4 }}
rules:
  {{- if eq . "broker" }}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  {{- else }}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "exeat.global" $it }}
  labels: {{- include "exeat.labels" $it | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "exeat.global" $it }}
subjects:
  - kind: ServiceAccount
    name: {{ include "exeat.component" $it }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
