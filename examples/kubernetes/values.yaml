# helm install exeat charts/exeat -n exeat --create-namespace -f examples/kubernetes/values.yaml
namespaces: [agents]
broker:
  envFromSecrets: [agent-secrets]  # or set vault.address and vault.role, and use a vault: source
config:
  secrets:
    github: {preset: github, source: "env:GITHUB_TOKEN"}
  agents:
    reviewer:
      allow:
        - {host: api.github.com, methods: [GET], paths: [/repos/acme/**]}
      secrets: [github]
      budget: {bytes: 500MB}
      task_budget: {bytes: 50MB}
  identities:
    - {service_accounts: [agents/default], agents: [reviewer]}
