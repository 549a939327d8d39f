name: acc

x-node: &node
  image: ${IMAGE:-acc-ray}
  pull_policy: never # it is built here, and a registry's image of that name would be a stranger's
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  environment:
    ACC_DEPLOY_MODE: rhoai
    ACC_COLLECTIVE_ID: ${ACC_COLLECTIVE_ID:-sol-01}
    ACC_JOURNAL_URL: postgresql://acc:${POSTGRES_PASSWORD:?put it in .env, as README.md shows}@postgres/acc
    ACC_JOURNAL_KEY: ${ACC_JOURNAL_KEY:?put it in .env, as README.md shows}
    ACC_METRICS_ADDRESS: 0.0.0.0:9464
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?put it in .env, as README.md shows}

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    command: [postgres, -c, max_connections=300] # each actor holds two
    restart: unless-stopped
    environment:
      POSTGRES_USER: acc
      POSTGRES_DB: acc
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put it in .env, as README.md shows}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["journal:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, acc]
      interval: 5s
      retries: 12

  head:
    <<: *node
    command: [ray, start, --head, --block, --port=6379, --dashboard-host=0.0.0.0, --object-store-memory=500000000]
    init: true
    shm_size: 1gb
    ports: ["127.0.0.1:8265:8265", "127.0.0.1:9464:9464", "127.0.0.1:10001:10001"]
    volumes: ["ray:/tmp/ray"]
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 15s
      retries: 8
    depends_on:
      postgres: {condition: service_healthy}

  keeper: # a driver on the head's node, as if the two were one pod
    <<: *node
    command: [acc, keep]
    network_mode: service:head
    pid: service:head
    volumes: ["ray:/tmp/ray"]
    depends_on:
      head: {condition: service_healthy, restart: true}

  worker:
    <<: *node
    command: [ray, start, --block, --address=head:6379, --object-store-memory=500000000]
    init: true
    shm_size: 1gb
    depends_on:
      head: {condition: service_healthy}

volumes:
  journal:
  ray:
