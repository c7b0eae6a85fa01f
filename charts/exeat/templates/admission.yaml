{{- /* The certificates are here because the API server must be told of the same CA. */}}
{{- $caBundle := .Values.tls.caBundle | b64enc }}
{{- if .Values.tls.existingSecret }}
{{- $caBundle = $caBundle | default (dig "data" "ca.crt" "" (lookup "v1" "Secret" .Release.Namespace .Values.tls.existingSecret)) }}
{{- if not (or $caBundle .Values.webhook.annotations) }}
{{- fail "tls.existingSecret needs tls.caBundle, or webhook.annotations that have it injected" }}
{{- end }}
{{- else }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "exeat.component" (list . "ca"))).data }}
{{- $ca := genCAWithKey "exeat cluster" 3650 (genPrivateKey "ecdsa") }}
{{- if $kept }}
{{- $ca = buildCustomCert (get $kept "tls.crt") (get $kept "tls.key") }}
{{- end }}
{{- $caBundle = b64enc $ca.Cert }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "exeat.metadata" (list . "ca") | nindent 2 }}
  annotations:
    # Running pods trust it for the rest of their lives. No pod mounts it.
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data:
  tls.crt: {{ $caBundle }}
  tls.key: {{ b64enc $ca.Key }}
{{- range $component := list "broker" "gateway" "webhook" }}
{{- $it := list $ $component }}
{{- $names := list (include "exeat.host" $it) (printf "%s.svc" (include "exeat.global" $it)) }}
{{- if eq $component "broker" }}
{{- /* localhost is for `kubectl port-forward`. */}}
{{- $names = concat $names (list "localhost") $.Values.tls.extraNames }}
{{- end }}
{{- $found := lookup "v1" "Secret" $.Release.Namespace (include "exeat.tlsSecret" $it) }}
{{- $data := $found.data }}
{{- $sameNames := eq (dig "metadata" "annotations" "exeat.dev/names" "" $found) (join "," $names) }}
{{- if not (and $sameNames (eq (dig "data" "ca.crt" "" $found) $caBundle)) }}
{{- $leaf := genSignedCertWithKey (printf "exeat %s" $component) nil $names 3650 $ca (genPrivateKey "ecdsa") }}
{{- $data = dict "ca.crt" $caBundle "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "exeat.tlsSecret" $it }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "exeat.labels" $it | nindent 4 }}
  annotations:
    exeat.dev/names: {{ join "," $names | quote }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}

{{- /* Takes (list $ PATH CA_BUNDLE). */}}
{{- define "exeat.hook" -}}
{{- $ := first . -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Fail
timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
clientConfig:
  {{- with last . }}
  caBundle: {{ . }}
  {{- end }}
  service:
    name: {{ include "exeat.component" (list $ "webhook") }}
    namespace: {{ $.Release.Namespace | quote }}
    port: 8443
    path: {{ index . 1 }}
namespaceSelector:
  matchLabels:
    exeat.dev/governed: "true"
  matchExpressions:
    # Or the webhook's own pods could not start without it.
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: [kube-system, {{ $.Release.Namespace | quote }}]
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "exeat.global" (list . "webhook") }}
  labels: {{- include "exeat.labels" (list . "webhook") | nindent 4 }}
  annotations: {{ toJson .Values.webhook.annotations }}
webhooks:
  - name: inject.exeat.dev
    {{- include "exeat.hook" (list . "/mutate" $caBundle) | nindent 4 }}
    # So that a container that another webhook adds is governed too, and comes after the sidecar.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "exeat.global" (list . "webhook") }}
  labels: {{- include "exeat.labels" (list . "webhook") | nindent 4 }}
  annotations: {{ toJson .Values.webhook.annotations }}
webhooks:
  - name: create.exeat.dev
    {{- include "exeat.hook" (list . "/validate" $caBundle) | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  - name: update.exeat.dev
    {{- include "exeat.hook" (list . "/validate" $caBundle) | nindent 4 }}
    rules:
      # A status update can change labels and annotations too.
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
    matchConditions:
      # The kubelet's reports, and the removal of a finalizer, go on while the webhook is down.
      - name: changes-what-governs-it
        expression: >-
          object.metadata.?labels != oldObject.metadata.?labels
          || object.metadata.?annotations != oldObject.metadata.?annotations
          || object.spec.?initContainers.orValue([]).map(c, c.image)
          != oldObject.spec.?initContainers.orValue([]).map(c, c.image)
  - name: exec.exeat.dev
    {{- include "exeat.hook" (list . "/validate" $caBundle) | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/exec]}
    matchConditions:
      - name: enters-the-sidecar
        expression: object.?container.orValue("").startsWith("exeat-")
  - name: token.exeat.dev
    {{- include "exeat.hook" (list . "/validate" $caBundle) | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [serviceaccounts/token]}
    matchConditions:
      # Running sidecars get their next tokens while the webhook is down.
      - name: not-from-a-kubelet
        expression: '!("system:nodes" in request.userInfo.?groups.orValue([]))'
      - name: for-the-broker
        expression: {{ printf "%s in object.spec.audiences" (include "exeat.audience" . | quote) | quote }}
