version: 1
project: harness-example
secrets:
  github:
    source: env:GITHUB_TOKEN
    env: GITHUB_TOKEN
    hosts: [github.com]
    git: true
agents:
  coder:
    allow:
      - host: github.com
        git: {repos: [acme/app], push: [refs/heads/agent/**]}
    secrets: [github]
    budget: {bytes: 500MB}
  reviewer:
    allow:
      - host: github.com
        git: {repos: [acme/app]}   # fetch only
    secrets: [github]
    budget: {bytes: 50MB}
