# Three servers that share sets, at 127.0.0.1:7471, :7472 and :7473:
#   export TENSORD_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.cluster.yaml up --build --detach --wait
#   tensord cluster --address 127.0.0.1:7471
name: tensord-cluster

x-server: &server
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: head # The image with etcd.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [token]
  command:
    - serve
    - --token-file=/run/secrets/token
    - --data-dir=/var/lib/tensord
  mem_limit: 2g # With no --place, cpu gets half of this.
  stop_grace_period: 5m # SIGTERM writes a snapshot.
  restart: unless-stopped

services:
  one:
    <<: *server
    environment: {TENSORD_HEAD: "1", TENSORD_ADVERTISE: "one:7465"}
    ports: ["127.0.0.1:7471:7465"]
    volumes: ["one:/var/lib/tensord"]

  two:
    <<: *server
    depends_on: [one]
    environment: {TENSORD_JOIN: "one:7465", TENSORD_ADVERTISE: "two:7465"}
    ports: ["127.0.0.1:7472:7465"]
    volumes: ["two:/var/lib/tensord"]

  three:
    <<: *server
    depends_on: [one]
    environment: {TENSORD_JOIN: "one:7465", TENSORD_ADVERTISE: "three:7465"}
    ports: ["127.0.0.1:7473:7465"]
    volumes: ["three:/var/lib/tensord"]

volumes:
  one:
  two:
  three:

secrets:
  token:
    environment: TENSORD_TOKEN
