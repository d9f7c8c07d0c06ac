# One server and its Redis. docs/deployment.md has the commands.
name: leaveout

x-restricted: &restricted
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *restricted
    image: leaveout:0.1.0-cpu
    build:
      context: ..
      args:
        DEVICE: cpu
    environment:
      LEAVEOUT_TOKEN: ${LEAVEOUT_TOKEN:?set it to a long random string}
      LEAVEOUT_READ_TOKEN: ${LEAVEOUT_READ_TOKEN:-}
      LEAVEOUT_REDIS: redis://redis:6379/0
      LEAVEOUT_REDIS_PASSWORD: &password ${LEAVEOUT_REDIS_PASSWORD:?set it to a long random string}
      LEAVEOUT_HEALTH: 127.0.0.1:50052
      LEAVEOUT_DRAIN_SECONDS: "20"
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9464:9464
    volumes:
      - store:/var/lib/leaveout
      # For what Redis cannot take. /tmp is memory.
      - cache:/var/tmp
    tmpfs: [/tmp]
    networks: [default, cache]
    healthcheck:
      test: [CMD, leaveout-probe]
      interval: 10s
      timeout: 5s
      start_period: 2m
    stop_grace_period: 30s
    depends_on: [redis]

  redis:
    <<: *restricted
    image: docker.io/library/redis:7.2-alpine
    user: redis
    command:
      - redis-server
      - --requirepass
      - *password
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-4gb}
      - --maxmemory-policy
      - allkeys-lru
    networks: [cache]

networks:
  cache:
    internal: true

volumes:
  store:
  cache:
