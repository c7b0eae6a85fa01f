image:
  # Built from the repository's Dockerfile, and pushed where your nodes can pull it.
  repository: exeat
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. Governed pods get them too, so they must exist in those namespaces.
  pullSecrets: []

# The broker's exeat.yaml: secrets, agents, identities, teams, policy and the rest. The chart fills
# in `stores`, and what it knows of `service`, `gateway` and `kubernetes`.
config: {}
# Text files to lay beside it, by name: Rego, CA certificates, public keys.
files: {}

# The namespaces in which pods may use gateway mode. Each gets the NetworkPolicy that it needs, and
# must exist already. Governing a namespace takes the label exeat.dev/governed=true.
namespaces: []
clusterDomain: cluster.local

# With neither of these two, the broker is one replica that keeps everything in files.
redis:
  url: ""  # rediss://redis.internal:6379/0
  sentinels: []
  master: ""
  existingSecret: ""
  passwordKey: password
  caFile: ""  # a name under `files`
postgres:
  url: ""  # postgresql://exeat@db.internal:5432/exeat
  existingSecret: ""
  passwordKey: password
  caFile: ""

vault:
  address: ""
  namespace: ""
  # kubernetes, approle or token. Default: kubernetes if there is a `role`, else token.
  authMethod: ""
  authMount: ""
  # For kubernetes, which logs in with the broker's service account.
  role: ""
  # For token, a Secret with VAULT_TOKEN. For approle, with VAULT_ROLE_ID and VAULT_SECRET_ID.
  existingSecret: ""
  caFile: ""

# The chart makes these once, and reads them back on each upgrade. A tool that only renders
# templates, such as Argo CD, can't read them back: give it existing Secrets.
keys:
  # With issuer.pem, journal.pem and gateway-ca.pem, as `exeat broker keys` makes them.
  existingSecret: ""
adminToken:
  # With the key `token`.
  existingSecret: ""
tls:
  # With tls.crt, tls.key and ca.crt, for the names of all three Services.
  existingSecret: ""
  # That Secret's ca.crt, for the API server. Or have it injected, by webhook.annotations.
  caBundle: ""
  # Further names on the broker's certificate.
  extraNames: []

broker:
  # Default: 2 with Redis and PostgreSQL, else 1.
  replicas: null
  # Secrets whose keys become variables, for `source: env:NAME`.
  envFromSecrets: []
  # For the embedded stores. Without it, budgets, revocations and the log end with the pod.
  persistence:
    enabled: true
    size: 10Gi
    storageClass: ""
  service: {type: ClusterIP, annotations: {}}
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

gateway:
  enabled: true
  replicas: 2
  workers: 1
  service: {type: ClusterIP, annotations: {}}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

webhook:
  replicas: 2
  timeoutSeconds: 10
  # On the two webhook configurations.
  annotations: {}
  resources:
    requests: {cpu: 25m, memory: 96Mi}
    limits: {memory: 256Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# Who may reach the broker and the gateway, beside governed pods.
networkPolicy:
  enabled: true
  # NetworkPolicy peers: an ingress controller, sidecars outside the cluster.
  brokerFrom: []
  gatewayFrom: []
  # Prometheus.
  metricsFrom: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
