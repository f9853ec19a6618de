# A hospital's site. Its settings are in .env.
name: crossmix-hospital

services:
  site:
    extends: {file: ../locked-down.yaml, service: locked-down}
    image: localhost/crossmix-site:cpu
    pull_policy: never
    build: {context: ../.., dockerfile: deploy/images/Dockerfile, target: site-cpu}
    group_add: ["${SCANS_GROUP:-10001}"]
    environment:
      HTTPS_PROXY: ${HTTPS_PROXY:-}
      NO_PROXY: ${NO_PROXY:-}
    volumes:
      - state:/state
      - type: bind
        source: ${SCANS:?Set SCANS in .env to the directory of scans.}
        target: /scans
        read_only: true
        bind: {create_host_path: false}

volumes:
  state:
