# A dashboard and alerts of the hospital's own.
include: [../monitoring/compose.yaml]

services:
  site:
    environment:
      CROSSMIX_METRICS_HOST: 0.0.0.0
      CROSSMIX_METRICS_PORT: 9477
    networks:
      default: {aliases: [metrics]}
