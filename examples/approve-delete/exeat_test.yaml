version: 1
cases:
  - {request: PUT https://api.example.com/items/7, expect: allow}
  - {request: DELETE https://api.example.com/items/7, expect: ask}
  - {request: "POST https://api.example.com/items/7?_method=delete", expect: ask}
  - {request: POST https://git.example.com/acme/app.git, push: [agent/fix], expect: allow}
  - {request: POST https://git.example.com/acme/app.git, push: [delete agent/fix], expect: ask}
  - name: asking grants nothing
    request: DELETE https://other.example.com/items/7
    expect: deny
