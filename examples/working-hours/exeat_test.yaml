version: 1
cases:
  - &at_work
    name: a Monday, on the stroke of nine
    request: GET https://api.example.com/items
    secrets: [api]
    at: 2030-01-07T09:00:00Z
    expect: allow
  - {<<: *at_work, name: a minute early, at: "2030-01-07T08:59:00Z", expect: deny}
  - {<<: *at_work, name: closing time, at: "2030-01-07T18:00:00Z", expect: deny}
  - {<<: *at_work, name: summer time, at: "2030-07-08T08:30:00Z"}
  - {<<: *at_work, name: a Saturday, at: "2030-01-05T12:00:00Z", expect: deny, code: denied_by_org}
  - {<<: *at_work, name: a Saturday with no secret, at: "2030-01-05T12:00:00Z", secrets: []}
