version: 1
secrets:
  api: {source: "env:API_TOKEN", env: API_TOKEN, hosts: [api.example.com]}
agents:
  lead:
    allow: [api.example.com]
    secrets: [api]
policy:
  rego: [./policy]
