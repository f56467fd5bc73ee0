# Three servers that share sets through etcd, at 127.0.0.1:7471, :7472 and :7473:
#   export TENSORD_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.cluster.yaml up --build --detach --wait
#   tensord cluster --address 127.0.0.1:7471
name: tensord-cluster

x-server: &server
  build:
    context: ..
    dockerfile: docker/Dockerfile
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [token]
  command:
    - serve
    - --token-file=/run/secrets/token
    - --etcd=http://etcd:2379
    - --data-dir=/var/lib/tensord
  depends_on: [etcd] # A server that starts first joins when etcd answers.
  mem_limit: 2g # With no --place, cpu gets half of this.
  stop_grace_period: 5m # SIGTERM writes a snapshot.
  restart: unless-stopped

services:
  etcd: # One member, and no TLS: for trying the cluster out.
    build:
      dockerfile_inline: |
        FROM debian:12-slim
        RUN apt-get update && apt-get install --yes --no-install-recommends etcd-server
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes: ["etcd:/data"]
    restart: unless-stopped

  one:
    <<: *server
    environment: {TENSORD_ADVERTISE: "one:7465"}
    ports: ["127.0.0.1:7471:7465"]
    volumes: ["one:/var/lib/tensord"]

  two:
    <<: *server
    environment: {TENSORD_ADVERTISE: "two:7465"}
    ports: ["127.0.0.1:7472:7465"]
    volumes: ["two:/var/lib/tensord"]

  three:
    <<: *server
    environment: {TENSORD_ADVERTISE: "three:7465"}
    ports: ["127.0.0.1:7473:7465"]
    volumes: ["three:/var/lib/tensord"]

volumes:
  etcd:
  one:
  two:
  three:

secrets:
  token:
    environment: TENSORD_TOKEN
