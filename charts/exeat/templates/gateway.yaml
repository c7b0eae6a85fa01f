{{- if .Values.gateway.enabled }}
{{- $it := list . "gateway" }}
{{- $broker := printf "https://%s:8443" (include "exeat.host" (list . "broker")) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "exeat.metadata" $it | nindent 2 }}
data:
  exeat.yaml: |
    version: 1
    broker:
      url: {{ $broker }}
      token: file:/var/run/secrets/exeat.dev/token
      ca_file: /etc/exeat/tls/ca.crt
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "exeat.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels: {{- include "exeat.selector" $it | nindent 6 }}
  template:
    metadata:
      # No checksum: the broker pushes changes, and a restart would cut the agents' streams.
      labels: {{- include "exeat.labels" $it | nindent 8 }}
      annotations: {{ toJson .Values.gateway.podAnnotations }}
    spec:
      {{- include "exeat.podSpec" $it | nindent 6 }}
      automountServiceAccountToken: false
      dnsConfig:
        # Or a Service could stand in for an upstream, by way of the search list.
        options: [{name: ndots, value: "1"}]
      containers:
        - name: gateway
          {{- include "exeat.container" . | nindent 10 }}
          command: [exeat, serve, --gateway, -c, /etc/exeat/config/exeat.yaml]
          args:
            - --listen=0.0.0.0:8443
            - --advertise={{ include "exeat.host" $it }}
            - --admin=0.0.0.0:9090
            - --workers={{ .Values.gateway.workers }}
          env:
            - {name: EXEAT_HOME, value: /var/lib/exeat/home}
            - {name: TMPDIR, value: /var/lib/exeat}
          ports:
            - {name: proxy, containerPort: 8443}
            - {name: admin, containerPort: 9090}
          {{- include "exeat.probes" (list "admin" "HTTP" "/readyz") | nindent 10 }}
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/exeat}
            - {name: config, mountPath: /etc/exeat/config, readOnly: true}
            - {name: tls, mountPath: /etc/exeat/tls, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/exeat.dev, readOnly: true}
        - name: exchange
          {{- include "exeat.container" . | nindent 10 }}
          command: [exeat, pod, exchange]
          args:
            - --broker={{ $broker }}
            - --broker-ca=/etc/exeat/tls/ca.crt
            - --tls-cert=/etc/exeat/tls/tls.crt
            - --tls-key=/etc/exeat/tls/tls.key
          ports:
            - {name: exchange, containerPort: 8444}
          {{- include "exeat.probes" (list "exchange" "HTTPS" "/healthz") | nindent 10 }}
          resources:
            requests: {cpu: 10m, memory: 80Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: tls, mountPath: /etc/exeat/tls, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - name: config
          configMap: {name: {{ include "exeat.component" $it }}}
        {{- include "exeat.tlsVolume" $it | nindent 8 }}
        - name: token
          projected:
            sources:
              - serviceAccountToken:
                  audience: {{ include "exeat.audience" . | quote }}
                  expirationSeconds: 3600
                  path: token
---
apiVersion: v1
kind: Service
metadata:
  {{- include "exeat.metadata" $it | nindent 2 }}
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector: {{- include "exeat.selector" $it | nindent 4 }}
  ports:
    - {name: proxy, port: 8443, targetPort: proxy}
    - {name: exchange, port: 8444, targetPort: exchange}
{{- if gt (int .Values.gateway.replicas) 1 }}
---
{{ include "exeat.disruptionBudget" $it }}
{{- end }}
{{- end }}
