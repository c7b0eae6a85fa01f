version: 1
cases:
  - {request: POST https://api.example.com/items, expect: allow}
  - {request: GET https://api.example.com/items, trust: unverified, expect: allow}
  - {request: POST https://api.example.com/items, trust: unverified, expect: deny, code: denied_by_org}
  - {request: PURGE https://api.example.com/items, trust: unverified, expect: deny}
  - name: a write dressed as a read
    request: GET https://api.example.com/items?_method=DELETE
    trust: unverified
    expect: deny
  - name: a fetch
    request: POST https://git.example.com/acme/app.git/git-upload-pack
    trust: unverified
    expect: allow
  - name: a push
    request: POST https://git.example.com/acme/app.git
    push: [agent/fix]
    trust: unverified
    expect: deny
    reason: only a verified agent
