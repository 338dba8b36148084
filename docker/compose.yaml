# docs/deploy.md says what to put in .env, beside this file.
services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: gpufleet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, to the output of openssl rand -hex 24}
    shm_size: 256m
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, as the first start runs a passing server on the socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gpufleet]
      interval: 5s
      retries: 12

  redis:
    image: redis:7
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env, to the output of openssl rand -hex 24}
    user: redis
    command: [sh, -c, 'exec redis-server --save "" --requirepass "$$REDISCLI_AUTH"']
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      retries: 12

  server:
    build: {context: .., dockerfile: docker/Dockerfile, target: server}
    restart: unless-stopped
    init: true
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
    environment:
      GPUFLEET_PUBLIC_URL: ${GPUFLEET_PUBLIC_URL:?set it in .env, to the address of your TLS proxy}
      GPUFLEET_DATABASE_URL: postgresql://gpufleet:${POSTGRES_PASSWORD}@postgres/gpufleet
      GPUFLEET_REDIS_URL: redis://:${REDIS_PASSWORD}@redis
      GPUFLEET_NODE_REDIS_URL: none
      # The proxy's requests come from the engine's gateway, which has a private address.
      GPUFLEET_TRUSTED_PROXIES: 172.16.0.0/12,192.168.0.0/16
    ports:
      - 127.0.0.1:8400:8400
    volumes:
      - server:/data
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open('http://127.0.0.1:8400/readyz', timeout=8)
      interval: 10s
      timeout: 10s
      start_period: 2m

  worker:
    profiles: [worker]
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: worker
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
        TORCH_VERSION: ${TORCH_VERSION:-}
    restart: unless-stopped
    depends_on:
      server: {condition: service_healthy}
    # The token is needed at the first start only.
    command: [--server, "http://127.0.0.1:8400", "--token=${JOIN_TOKEN:-}"]
    network_mode: host
    pid: host
    shm_size: 16g
    # As in the systemd unit: data loaders pass each batch as a descriptor, and InfiniBand locks its buffers.
    ulimits:
      nofile: {soft: 65536, hard: 524288}
      memlock: {soft: -1, hard: -1}
    volumes:
      - worker:/data
      - models:/home/fleet-jobs
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    healthcheck:
      # The worker writes this file whenever the server answers it.
      test: [CMD-SHELL, "find /data/worker/contact -mmin -1 | grep -q ."]
      interval: 15s
      start_period: 1m

volumes:
  database:
  server:
  worker:
  models:
