{{- $it := list . "webhook" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "exeat.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{- include "exeat.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "exeat.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "exeat.podSpec" $it | nindent 6 }}
      containers:
        - name: webhook
          {{- include "exeat.container" . | nindent 10 }}
          command: [exeat, webhook, -c, /etc/exeat/config/exeat.yaml]
          args: [--tls-cert=/etc/exeat/tls/tls.crt, --tls-key=/etc/exeat/tls/tls.key]
          env:
            - {name: EXEAT_HOME, value: /tmp/home}
          ports:
            - {name: https, containerPort: 8443}
          {{- include "exeat.probes" (list "https" "HTTPS" "/healthz") | nindent 10 }}
          resources: {{ toJson .Values.webhook.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/exeat/config, readOnly: true}
            - {name: tls, mountPath: /etc/exeat/tls, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap: {name: {{ include "exeat.component" (list . "config") }}}
        {{- include "exeat.tlsVolume" $it | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "exeat.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "exeat.selector" $it | nindent 4 }}
  ports:
    - {name: https, port: 8443, targetPort: https}
{{- if gt (int .Values.webhook.replicas) 1 }}
---
{{ include "exeat.disruptionBudget" $it }}
{{- end }}
