version: 1
agents:
  lead:
    allow: [api.example.com]
  reviewer: {parent: lead, allow: inherit}
  helper: {parent: reviewer, allow: inherit}
policy:
  rego: [./policy]
