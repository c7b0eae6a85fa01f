# Both replicas read this, and take up a change within a second or two.
version: 1
project: tour

secrets:
  sample:
    source: vault:secret/agents/sample#token
    env: SAMPLE_TOKEN
    hosts: [api.example.test:9443]

agents:
  builder:
    allow:
      - {host: "api.example.test:9443", methods: [GET], addresses: [127.0.0.1/32]}
    secrets: [sample]
    budget: {bytes: 50MB}

teams:
  web: {agents: [builder]}
identities:
  - {tokens: [gateway], agents: "*", gateway: true}

upstream:
  hosts: {api.example.test: 127.0.0.1}
  ca_file: /run/exeat/broker/ca.pem

service:
  url: https://127.0.0.1:8443
  keys: /run/exeat/broker/keys
  tls: {cert_file: /run/exeat/broker/tls.pem, key_file: /run/exeat/broker/tls.key}
  drain: 2s
gateway:
  url: https://127.0.0.1:3128
stores:
  redis:
    url: redis://redis:6379
    password: file:/run/exeat/broker/redis.password
  postgres:
    url: postgresql://exeat@postgres:5432/postgres
    password: file:/run/exeat/broker/postgres.password
