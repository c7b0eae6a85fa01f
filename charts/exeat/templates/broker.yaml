{{- $it := list . "broker" }}
{{- $fleet := include "exeat.fleet" . }}
{{- $replicas := include "exeat.brokerReplicas" . | int }}
{{- $persistent := and (not $fleet) .Values.broker.persistence.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "exeat.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  strategy:
    {{- if $fleet }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else }}
    # The old pod must have let go of the files before the new one starts.
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "exeat.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "exeat.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "exeat.podSpec" $it | nindent 6 }}
      containers:
        - name: broker
          {{- include "exeat.container" . | nindent 10 }}
          command: [exeat, broker, -c, /etc/exeat/config/exeat.yaml]
          env:
            - {name: EXEAT_HOME, value: /var/lib/exeat/home}
            - {name: EXEAT_ADMIN_TOKEN_FILE, value: /etc/exeat/admin/token}
            {{- with .Values.vault }}
            {{- $method := .authMethod | default (ternary "" "kubernetes" (empty .role)) }}
            {{- $ca := ternary "" (print "/etc/exeat/config/" .caFile) (empty .caFile) }}
            {{- range $name, $value := dict "ADDR" .address "NAMESPACE" .namespace "ROLE" .role "AUTH_METHOD" $method "AUTH_MOUNT" .authMount "CACERT" $ca }}
            {{- if $value }}
            - {name: VAULT_{{ $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- end }}
            {{- end }}
          {{- with append .Values.broker.envFromSecrets .Values.vault.existingSecret | compact }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: https, containerPort: 8443}
          {{- include "exeat.probes" (list "https" "HTTPS" "/readyz") | nindent 10 }}
          resources: {{ toJson .Values.broker.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/exeat}
            - {name: tmp, mountPath: /tmp}
            {{- range list "config" "tls" "keys" "admin" "redis" "postgres" }}
            {{- if or (not (has . (list "redis" "postgres"))) (get $.Values .).existingSecret }}
            - {name: {{ . }}, mountPath: /etc/exeat/{{ . }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: state
          {{- if $persistent }}
          persistentVolumeClaim: {claimName: {{ include "exeat.component" $it }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap: {name: {{ include "exeat.component" (list . "config") }}}
        {{- include "exeat.tlsVolume" $it | nindent 8 }}
        {{- range $name, $given := dict "keys" .Values.keys "admin" .Values.adminToken }}
        - name: {{ $name }}
          secret:
            secretName: {{ $given.existingSecret | default (include "exeat.component" (list $ $name)) | quote }}
            defaultMode: 288
        {{- end }}
        {{- range $name, $store := dict "redis" .Values.redis "postgres" .Values.postgres }}
        {{- if $store.existingSecret }}
        - name: {{ $name }}
          secret:
            secretName: {{ quote $store.existingSecret }}
            defaultMode: 288
            items: [{key: {{ quote $store.passwordKey }}, path: password}]
        {{- end }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "exeat.metadata" $it | nindent 2 }}
  annotations: {{ toJson .Values.broker.service.annotations }}
spec:
  type: {{ .Values.broker.service.type }}
  selector: {{- include "exeat.selector" $it | nindent 4 }}
  ports:
    - {name: https, port: 8443, targetPort: https}
{{- if gt $replicas 1 }}
---
{{ include "exeat.disruptionBudget" $it }}
{{- end }}
{{- if $persistent }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "exeat.metadata" $it | nindent 2 }}
  annotations:
    # It holds the audit log.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.broker.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.broker.persistence.size }}}
{{- end }}
