# The coordinator. Its settings are in .env.
name: crossmix-coordinator
include: [../monitoring/compose.yaml]

x-crossmix: &crossmix
  extends: {file: ../locked-down.yaml, service: locked-down}
  image: localhost/crossmix-coordinator
  pull_policy: never
  volumes: ["state:/state"]

services:
  # Makes the certificate authority on the first start, and afterwards only applies the address.
  init:
    <<: *crossmix
    build: {context: ../.., dockerfile: deploy/images/Dockerfile, target: coordinator}
    command:
      - crossmix
      - coordinator
      - init
      - ${COORDINATOR_HOST:?Set COORDINATOR_HOST in .env to the name or address that sites will call.}
      - --port=${COORDINATOR_PORT:-8443}
      - --listen-port=8443
    network_mode: none
    restart: "no"
    healthcheck: {disable: true}

  # The nginx gateway and the SuperLink. It is the only service that faces the sites, on a network of its own.
  coordinator:
    <<: *crossmix
    depends_on:
      init: {condition: service_completed_successfully}
    ports: ["${COORDINATOR_PORT:-8443}:8443"]
    networks: [sites]

  monitor:
    <<: *crossmix
    command: [crossmix, coordinator, monitor]
    depends_on:
      init: {condition: service_completed_successfully}
    environment: {CROSSMIX_METRICS_HOST: 0.0.0.0}
    networks:
      default: {aliases: [metrics]}
    healthcheck: {disable: true}

  # `docker compose up -d train` trains studies/$STUDY.toml into runs/$STUDY, or resumes it.
  train:
    <<: *crossmix
    profiles: [train]
    command:
      - crossmix
      - coordinator
      - train
      - --config=/studies/${STUDY:-example}.toml
      - --out=runs/${STUDY:-example}
    volumes: ["state:/state", "./studies:/studies:ro"]
    networks: [sites]
    # A restart resumes the run. tini maps exit code 3, of `crossmix coordinator stop`, to 0: no restart.
    entrypoint: [tini, -e, "3", --]
    restart: on-failure:10
    healthcheck: {disable: true}

networks:
  sites:

volumes:
  state:
