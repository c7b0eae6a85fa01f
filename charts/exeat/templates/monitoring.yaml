{{- if .Values.serviceMonitor.enabled }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.metricsFrom) }}
{{- fail "Prometheus could not reach the metrics; name it in networkPolicy.metricsFrom" }}
{{- end }}
{{- if .Values.gateway.enabled }}
# Apart from the gateway's own Service, which may be a load balancer.
apiVersion: v1
kind: Service
metadata: {{- include "exeat.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "exeat.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "exeat.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "exeat.labels" (list . "metrics") | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: exeat
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [broker, metrics]}
  endpoints:
    - port: https
      scheme: https
      interval: {{ .Values.serviceMonitor.interval }}
      tlsConfig:
        serverName: {{ include "exeat.host" (list . "broker") }}
        ca:
          secret: {name: {{ include "exeat.tlsSecret" (list . "broker") | quote }}, key: ca.crt}
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
