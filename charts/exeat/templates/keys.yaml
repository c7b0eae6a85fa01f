{{- /* Made once. What the cluster has already is written back whole, retired keys included. */}}
{{- if not .Values.keys.existingSecret }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "exeat.component" (list . "keys"))).data }}
{{- if not $data }}
{{- $ca := genCAWithKey "exeat gateway" 3650 (genPrivateKey "ecdsa") }}
{{- $data = dict "gateway-ca.pem" (print $ca.Key $ca.Cert | b64enc) }}
{{- $_ := set $data "issuer.pem" (genPrivateKey "ed25519" | b64enc) }}
{{- $_ = set $data "journal.pem" (genPrivateKey "ed25519" | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "exeat.metadata" (list . "keys") | nindent 2 }}
  annotations:
    # The log outlives the release, and can't be verified without them.
    helm.sh/resource-policy: keep
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- if not .Values.adminToken.existingSecret }}
{{- $found := lookup "v1" "Secret" .Release.Namespace (include "exeat.component" (list . "admin")) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "exeat.metadata" (list . "admin") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $found | quote }}
{{- end }}
