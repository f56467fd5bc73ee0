# A server, and a client under another uid that maps its tensors:
#   export TENSORD_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build
name: tensord

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [token]

services:
  server:
    <<: *image
    command:
      - serve
      - --socket=/run/tensord/socket
      - --socket-group=10001
      - --token-file=/run/secrets/token
      - --data-dir=/var/lib/tensord
      - --memory-dir=/host-shm/tensord
    ports:
      - 127.0.0.1:7465:7465 # gRPC
      - 127.0.0.1:7466:7466 # The page, /metrics and /healthz
      - 127.0.0.1:7467:7467 # The direct lane
    volumes:
      - socket:/run/tensord
      - data:/var/lib/tensord
      # A tmpfs volume would be emptied with the container. The server makes its own folder in the
      # host's, since one that Docker made after a reboot would be root's.
      - /dev/shm:/host-shm
    mem_limit: 4g # With no --place, cpu gets half of this.
    stop_grace_period: 5m # SIGTERM writes a snapshot.
    restart: unless-stopped

  client:
    <<: *image
    entrypoint: [python3, /client.py]
    user: "10002:10002"
    group_add: ["10001"] # The socket's group.
    environment:
      TENSORD_ADDRESS: unix:/run/tensord/socket
      TENSORD_TOKEN_FILE: /run/secrets/token
    volumes:
      - socket:/run/tensord:ro
      - ./client.py:/client.py:ro
    network_mode: none
    healthcheck:
      disable: true
    depends_on:
      server:
        condition: service_healthy

volumes:
  socket:
  data:

secrets:
  token:
    environment: TENSORD_TOKEN
