version: 1
cases:
  - {agent: lead, request: GET https://api.example.com/, expect: allow}
  - {agent: reviewer, request: GET https://api.example.com/, expect: allow}
  - {agent: reviewer, task: PROJ-1, request: GET https://api.example.com/, expect: allow}
  - {agent: helper, request: GET https://api.example.com/, expect: deny, reason: 3 agents deep}
