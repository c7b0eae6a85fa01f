# What an editor says of each key, by model. A key that is not here gets its field's docstring.
ConfigFile:
  version: The format of this file.
  project: Budgets, revocations and audit rows are kept by project. By default, this folder's.
  secrets: By name. The sandbox gets a placeholder, and the sidecar swaps in the real value.
  agents: By name. What an agent and all its ancestors don't allow is refused.
  capabilities: The team's own named sets of rules.
  registries: Where package managers' registries are, if not where this machine's clients say.
  issuers: By name. Who else may sign the first link of a chain.
  approvals: How requests wait for a person.
  policy: The team's own Rego, which narrows every agent further.
  upstream: How upstreams are reached.
  broker: The fleet that this machine joins. The broker then defines secrets and agents.
  service: How `exeat broker` listens, and how it knows people and sidecars.
  stores: The broker's Redis and PostgreSQL. With neither, it uses files.
  teams: By name. Each owns some agents, with all below them.
  roles: Who has which role, in which teams.
  identities: Which sidecars may run as which agents.
  retention: When the audit log's segments are compressed and removed.
  collectors: By name. Other systems that are sent the audit log.
  gateway: How one sidecar serves many sandboxes.
  kubernetes: What goes into a governed pod.
  sandboxes: The manager of lasting sandboxes.
  limits: What one sandbox may take of the sidecar.
  profiles: By name. What isolates a sandbox, what it sees, and what it may take of the machine.
  isolation: The least isolation for verified and for unverified agents.
  confirmed_keys: Public keys whose holders stay verified when a chain is passed on to them.
  prices: What CPU time and memory cost, for budgets that cap their sum.
Profile:
  version: Raise it when the profile changes. The log records it.
  runtime: One runtime by name, in place of isolation_level.
  isolation_level: The lightest installed runtime that is at least this strong is chosen.
  image: An image's name, or a folder that starts with ./ or /.
  workspace: How the working folder is shared. With isolated, it is not.
  mounts: Each is SRC[:DST][:ro|rw], as for --mount.
  cpus: How many cores' worth of time it may use, as in 0.5.
  memory: The most that it may hold, as in 2GB.
  processes: The most processes and threads that it may have.
  ttl: When the sandbox is stopped. By default, after 8h.
Floors:
  verified: By default none, which allows any runtime.
  unverified: By default vm.
Prices:
  cpu_second: The price of a second of one core.
  memory_hour: The price of one GB for an hour.
SecretConfig:
  kind: token by default, or aws, hmac, client-certificate, oauth2, google, github-app or postgres.
  preset: Fills in the keys for a well-known service, such as github.
  source: vault:PATH#FIELD, vault-lease:PATH, env:NAME, file:PATH or sealed:TEXT. Never the value.
  env: The variable in which the sandbox finds its placeholder.
  hosts: The only hosts that may receive it, as host[:port]. 443 when no port is given.
  headers: Headers that may carry it. By default, Authorization.
  query: Query parameters that may carry it.
  form_fields: Fields of a form that may carry it.
  json_fields: Fields of a JSON body that may carry it.
  path_prefix: The start of a path, after which it may stand.
  mints: Fields of a reply whose new tokens are kept out of the sandbox.
  git: Whether git in the sandbox offers the placeholder by itself.
  shape: What the placeholder looks like. By default, like the real value.
  refresh: How often the source is read again, as in 5s.
Shape:
  prefix: A token's public start, as in ghp_.
  length: In characters, with the prefix.
  alphabet: alphanumeric, lower, upper, digits, hex, upper-hex, base64 or base64url.
GrantConfig: &grant
  capabilities: Named sets of rules to add.
  allow: Rules, any of which may match. An agent with a parent may write inherit.
  deny: Rules that win over any allow.
  ask: Of what is allowed, what must wait for a person's approval.
  secrets: Names of the secrets that it may use.
  budget: Caps, shared with its descendants.
Capability: *grant
AgentConfig:
  parent: The agent that delegates to this one. A child never has more than its parent.
  task_budget: Caps for each --task.
  ttl: The life of its chain. By default the parent's, or else 8h.
  trust: An unverified agent, and all below it, need strong isolation.
  profile: The profile of its sandboxes. By default, its parent's.
Rule:
  host: 'host[:port], "*.example.com" for the names below one, or "*" for any public host.'
  methods: HTTP methods. Any, if omitted.
  paths: Patterns, in which * is one segment and ** is none or more. Any, if omitted.
  git: Repositories to fetch and refs to push, in place of methods and paths.
  graphql: GraphQL operations, at the rule's paths.
  mcp: MCP tools and methods, at the rule's paths.
  jsonrpc: JSON-RPC methods, at the rule's paths.
AllowRule:
  addresses: Non-public ranges that the host may resolve to. Every link needs them.
  protocol: tcp or tls grants an opaque tunnel, which is metered but not inspected.
  http2: Prefer HTTP/2 where the client offers both versions.
  other_credentials: Let credentials that exeat did not issue go to a host that has a secret.
GitRule:
  repos: Paths on the host, as in acme/app or acme/*.
  push: Full refs, as in refs/heads/agent/**.
GraphqlRule:
  operations: query, mutation or subscription.
McpRule:
  tools: Tools that may be called, as in search or read_*.
JsonRpcRule:
  methods: As in eth_call or eth_get*.
Budget:
  bytes: A cap on both directions together, as in 500MB.
  bytes_sent: A cap on what is sent, as in 10MB.
  requests: A cap on requests, as in 5000.
  per: The UTC calendar window of the caps.
  rate: Requests beyond it are refused, as in 10/s.
  bandwidth: Streams are slowed to it, as in 5MB/s.
RegistriesConfig:
  pypi: The URLs of Python indexes.
  npm: The URLs of npm registries.
  apt: The URLs of apt archives.
Registry:
  url: With no user or password.
  addresses: Non-public ranges that it may resolve to.
IssuerConfig:
  keys: Public keys, or files that hold them.
  jwks: An https URL or a file that lists its keys.
  ca_file: Certificates trusted for jwks.
  refresh: How often jwks is read again.
  secrets: The secrets that it may grant.
  addresses: The non-public ranges that it may grant.
  hosts: The hosts that it may grant. Any, if omitted.
  max_ttl: The longest life that it may give a chain.
  trust: Its chains are unverified unless this says verified.
ApprovalsConfig:
  timeout: How long a request is held. Silence denies.
  webhook: Called when a request starts to wait.
WebhookConfig:
  url: An http or https URL, with no login.
Source:
  rego: Files and folders of Rego in package exeat.org, or one built bundle.
  bundle_url: Where a signed bundle is polled.
  bundle_token: The bearer token for bundle_url, as env:NAME or file:PATH.
  bundle_ca_file: Certificates trusted for bundle_url.
Token:
  env: A variable's name.
  file: A file's path.
PolicyConfig:
  timeout: The time for one decision, as in 1s.
  opa_url: An OPA server that evaluates the team's Rego in place of the embedded evaluator.
  opa_token: The bearer token for opa_url, as env:NAME or file:PATH.
  opa_ca_file: Certificates trusted for opa_url.
  shadow: A second policy, whose answers are recorded and not enforced.
UpstreamConfig:
  ca_file: Certificates trusted beside the system's roots.
  hosts: Fixed addresses for names, in place of DNS.
  proxy: A corporate proxy through which connections are tunnelled.
ProxyConfig:
  url: http://host:port or https://host:port, with no password.
  bypass: Hosts that are dialled directly.
Limits:
  connections: Open at once.
  header_bytes: The size of a request's head, as in 64KiB.
TokenizerConfig:
  open_key: The source of the key that opens sealed secrets.
