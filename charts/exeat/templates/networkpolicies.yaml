{{- define "exeat.peer" -}}
- namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: {{ (first .).Release.Namespace | quote }}
  podSelector:
    matchLabels: {{- include "exeat.selector" . | nindent 6 }}
{{- end }}

{{- define "exeat.governed" -}}
- namespaceSelector:
    matchLabels: {exeat.dev/governed: "true"}
  podSelector:
    matchLabels: {exeat.dev/mode: {{ . }}}
{{- end }}

{{- /* Gateway mode's only guard, so networkPolicy.enabled has no say in it. */}}
{{- range ternary .Values.namespaces list .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "exeat.global" (list $ "fence") }}
  namespace: {{ quote . }}
  labels: {{- include "exeat.labels" (list $ "fence") | nindent 4 }}
  annotations:
    # Its pods outlive the release, and would be left with an open network.
    helm.sh/resource-policy: keep
spec:
  podSelector:
    matchLabels: {exeat.dev/mode: gateway}
  policyTypes: [Ingress, Egress]
  egress:
    # No DNS: the name in a query would carry data out.
    - to: {{- include "exeat.peer" (list $ "gateway") | nindent 8 }}
      ports: [{port: 8443}, {port: 8444}]
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $peers := .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "exeat.metadata" (list . "broker") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "exeat.selector" (list . "broker") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8443}]
      from:
        {{- include "exeat.governed" "sidecar" | nindent 8 }}
        {{- include "exeat.peer" (list . "gateway") | nindent 8 }}
        {{- range concat $peers.brokerFrom $peers.metricsFrom }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "exeat.metadata" (list . "webhook") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "exeat.selector" (list . "webhook") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # From anywhere, since no selector can name the API server.
    - ports: [{port: 8443}]
{{- if .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "exeat.metadata" (list . "gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "exeat.selector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8443}, {port: 8444}]
      from: {{- include "exeat.governed" "gateway" | nindent 8 }}
    {{- with $peers.gatewayFrom }}
    - ports: [{port: 8443}]
      from: {{ toJson . }}
    {{- end }}
    {{- with $peers.metricsFrom }}
    - ports: [{port: 9090}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
