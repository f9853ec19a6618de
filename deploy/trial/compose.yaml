# The demo's synthetic hospitals on one machine, with the dashboards.
name: crossmix-trial
include: [../monitoring/compose.yaml]

x-crossmix: &crossmix
  extends: {file: ../locked-down.yaml, service: locked-down}
  image: localhost/crossmix-full
  pull_policy: never
  volumes: ["state:/state"]

services:
  demo:
    <<: *crossmix
    build: {context: ../.., dockerfile: deploy/images/Dockerfile, target: full}
    command: [crossmix, demo, --out=demo]
    environment: {CROSSMIX_LOG_FORMAT: text}
    network_mode: none
    restart: "no"
    healthcheck: {test: [CMD, test, -f, demo/run/status.json], interval: 2s, retries: 300}

  monitor:
    <<: *crossmix
    command: [crossmix, coordinator, monitor, demo/run, --home=demo/federation/coordinator]
    depends_on:
      demo: {condition: service_healthy}
    environment: {CROSSMIX_METRICS_HOST: 0.0.0.0}
    networks:
      default: {aliases: [metrics]}
    healthcheck: {disable: true}

volumes:
  state:
