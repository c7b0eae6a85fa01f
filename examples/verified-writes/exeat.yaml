version: 1
agents:
  lead:
    allow:
      - api.example.com
      - {host: git.example.com, git: {repos: [acme/app], push: [refs/heads/agent/**]}}
policy:
  rego: [./policy]
