# A fleet to try: `docker compose up --build`, then docs/fleet-tour.md. It is not for production:
# Vault runs in its development mode, and the stores are reached without TLS.
#
# `setup` makes every password, token and key, each in the volume of the service that needs it.
# `make fleet` reads this file too, and runs the same commands from local programs.
name: exeat

x-exeat: &exeat
  build: .
  read_only: true
  tmpfs: [/tmp, "/var/lib/exeat:uid=15001,gid=15001,mode=0700"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-step: &step
  <<: *exeat
  user: "0"  # a new volume is root's
  cap_add: [DAC_OVERRIDE]
  entrypoint: [python, /etc/exeat/prepare.py]
  volumes:
    - ./deploy:/etc/exeat:ro
    - broker:/run/exeat/broker
    - desk:/run/exeat/desk
    - gateway:/run/exeat/gateway
    - postgres:/run/exeat/postgres
    - redis:/run/exeat/redis
    - sample:/run/exeat/sample
    - vault:/run/exeat/vault

x-probe: &probe
  interval: 2s
  timeout: 10s
  retries: 60

x-broker: &broker
  <<: *exeat
  command: [broker, -c, /etc/exeat/broker.yaml, --listen, "0.0.0.0:8443"]
  environment:
    VAULT_ADDR: http://vault:8200
    VAULT_TOKEN_FILE: /run/exeat/broker/vault.token
    EXEAT_ADMIN_TOKEN_FILE: /run/exeat/broker/admin.token
  volumes: ["./deploy:/etc/exeat:ro", "broker:/run/exeat/broker:ro"]
  networks: {default: {aliases: [broker]}, stores: {}}
  depends_on:
    seed: {condition: service_completed_successfully}
    redis: {condition: service_started}
    postgres: {condition: service_healthy}
  healthcheck:
    <<: *probe
    test: [CMD, python, /etc/exeat/probe.py, "https://localhost:8443/readyz", /run/exeat/broker/ca.pem]
  stop_grace_period: 15s

services:
  setup:
    <<: *step
    command: [secrets, /run/exeat]
    network_mode: none

  vault:
    image: hashicorp/vault:2.0
    # It prints its root token on standard output, and its log on standard error.
    entrypoint:
      - sh
      - -c
      - >-
        VAULT_DEV_ROOT_TOKEN_ID=$$(cat /run/exeat/vault/root.token)
        exec vault server -dev -dev-no-store-token -dev-listen-address=0.0.0.0:8200 > /dev/null
    user: vault
    cap_add: [IPC_LOCK]
    volumes: ["vault:/run/exeat/vault:ro"]
    networks: [stores]
    depends_on: {setup: {condition: service_completed_successfully}}

  redis:
    image: redis:8
    command: [redis-server, /run/exeat/redis/redis.conf, --bind, 0.0.0.0, --port, "6379"]
    volumes: ["redis:/run/exeat/redis:ro"]
    networks: [stores]
    depends_on: {setup: {condition: service_completed_successfully}}

  postgres:
    image: postgres:18
    command: [postgres, -h, 0.0.0.0, -p, "5432"]
    environment:
      POSTGRES_USER: exeat
      POSTGRES_DB: postgres
      POSTGRES_PASSWORD_FILE: /run/exeat/postgres/password
    volumes: ["postgres:/run/exeat/postgres:ro", "database:/var/lib/postgresql"]
    networks: [stores]
    depends_on: {setup: {condition: service_completed_successfully}}
    healthcheck:
      <<: *probe
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, exeat, -d, postgres]

  seed:
    <<: *step
    command: [vault, /run/exeat, "http://vault:8200"]
    networks: [stores]
    depends_on: {vault: {condition: service_started}}

  broker-1:
    <<: *broker
    ports: ["127.0.0.1:8443:8443"]

  broker-2:
    <<: *broker
    ports: ["127.0.0.1:8444:8443"]

  enrol:
    <<: *step
    command: [gateway, /run/exeat, "https://broker:8443"]
    depends_on:
      broker-1: {condition: service_healthy}
      broker-2: {condition: service_healthy}

  gateway:
    <<: *exeat
    command: [serve, --gateway, -c, /etc/exeat/gateway.yaml, --workers, "1", --drain, 5s,
              --listen, "0.0.0.0:3128", --advertise, 127.0.0.1, --admin, "127.0.0.1:9090"]
    # Its state holds the journal that it has yet to ship.
    tmpfs: [/tmp]
    volumes: ["./deploy:/etc/exeat:ro", "gateway:/run/exeat/gateway:ro", "spool:/var/lib/exeat"]
    ports: ["127.0.0.1:3128:3128", "127.0.0.1:9443:9443"]
    depends_on: {enrol: {condition: service_completed_successfully}}
    healthcheck:
      <<: *probe
      test: [CMD, python, /etc/exeat/probe.py, "http://127.0.0.1:9090/readyz"]
    stop_grace_period: 20s

  # An API for the tour. In the gateway's network, it has one address from there and from the host.
  sample:
    <<: *exeat
    entrypoint: [python, /etc/exeat/sample.py]
    command: [/run/exeat/sample, 0.0.0.0, "9443"]
    init: true
    volumes: ["./deploy:/etc/exeat:ro", "sample:/run/exeat/sample:ro"]
    network_mode: service:gateway
    healthcheck:
      <<: *probe
      test: [CMD, python, /etc/exeat/probe.py, "https://localhost:9443/", /run/exeat/sample/ca.pem]

networks:
  stores: {internal: true}

volumes: {broker: {}, database: {}, desk: {}, gateway: {}, postgres: {}, redis: {}, sample: {}, spool: {}, vault: {}}
