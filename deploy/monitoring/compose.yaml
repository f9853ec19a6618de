# Prometheus, Alertmanager and Grafana, for whichever service has the network alias `metrics`.
services:
  prometheus:
    extends: {file: ../locked-down.yaml, service: locked-down}
    image: docker.io/prom/prometheus:v3.13.5
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - prometheus:/prometheus
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro

  alertmanager:
    extends: {file: ../locked-down.yaml, service: locked-down}
    image: docker.io/prom/alertmanager:v0.35.0
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    ports: ["127.0.0.1:${ALERTMANAGER_PORT:-9093}:9093"]
    volumes:
      - alertmanager:/alertmanager
      - ./${ALERT_ROUTES:-alertmanager.yml}:/etc/alertmanager/alertmanager.yml:ro

  grafana:
    extends: {file: ../locked-down.yaml, service: locked-down}
    image: docker.io/grafana/grafana:12.4.15
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Set GRAFANA_PASSWORD in .env. There is no default.}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/${HOME_DASHBOARD:-coordinator}.json
      GF_LOG_MODE: console
      # Grafana otherwise calls out.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/source.yml:/etc/grafana/provisioning/datasources/crossmix.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/crossmix.yml:ro
      - ./dashboards:/etc/grafana/dashboards:ro

volumes:
  prometheus:
  alertmanager:
  grafana:
