global:
  scrape_interval: 10s
  evaluation_interval: 10s
  # Where you serve crossmix's docs/ directory. Each alert's runbook_url starts with it.
  # external_labels: {docs_url: "https://git.example.org/crossmix/blob/main/docs"}

rule_files: [alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: crossmix
    static_configs:
      - targets: ["metrics:9477"]
