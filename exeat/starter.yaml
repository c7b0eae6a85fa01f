# What each agent may reach, with which secrets, and how much it may spend.
# Whatever is not allowed here is refused. Relative paths are relative to this file.
version: 1

# Budgets, revocations and the audit log are kept by project. The default belongs to this folder;
# name one to keep them when the folder moves, or to share them between checkouts.
# project: my-project

# The sandbox holds only a placeholder. The sidecar swaps in the real value on the way out.
# To use this one, uncomment it and the two `secrets:` lines further down.
# secrets:
#   github:
#     source: env:GITHUB_TOKEN      # or file:PATH, or vault:secret/agents/github#token
#     env: GITHUB_TOKEN             # the sandbox finds its placeholder here
#     hosts: [api.github.com, github.com]
#     git: true                     # git in the sandbox offers the placeholder by itself

agents:
  lead:
    # Named sets of rules. Also: pypi, npm, apt, openai, github-read, github-write, web-read.
    # capabilities: [anthropic]
    allow:
      - host: api.github.com        # or "*.example.com"; ports 443 and 80 unless one is given
        methods: [GET]              # omitted: any
      - host: github.com
        git:
          repos: ["*/*"]            # fetch from any repository; narrow it, as in [acme/app]
          # push: [refs/heads/agent/**]
      # - host: wiki.internal:8443
      #   addresses: [10.20.0.0/16] # a non-public address needs this, in every link
    deny:                           # a deny wins over any allow
      - host: api.github.com
        paths: [/user/emails/**]    # * is one segment, ** is none or more
    # secrets: [github]
    budget: {bytes: 2GB, per: day}  # both directions; per: hour, day, month or total
    task_budget: {bytes: 500MB}     # for each --task
    ttl: 8h

  # A child never has more than its parent, and what it spends is charged to both.
  reviewer:
    parent: lead
    allow:
      - {host: api.github.com, methods: [GET], paths: [/repos/**]}
      - {host: github.com, git: {repos: ["*/*"]}}
    # secrets: [github]
    budget: {bytes: 500MB}

# Your team's own Rego, in `package exeat.org`, narrows all of this further.
# policy:
#   rego: [./org-policy]

# upstream:
#   ca_file: ./internal-ca.pem      # trusted beside the system's roots
