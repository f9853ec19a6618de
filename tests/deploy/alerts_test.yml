# For `promtool test rules`. Each alert fires when it should, and not before or for a healthy neighbour.
rule_files: [../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m

tests:
  - name: the only site of a class disconnects
    interval: 1m
    input_series:
      - {series: 'crossmix_site_connected{site="north"}', values: 1 1 0x20}
      - {series: 'crossmix_site_connected{site="restarts"}', values: 1 0 0 1 0 0 0 1x15}
      - {series: 'crossmix_run_quorum_sites{class="covid"}', values: 1 1 0x20}
      - {series: 'crossmix_run_quorum_sites{class="normal"}', values: 2x22}
      - {series: 'crossmix_site_state{site="west", state="declined"}', values: 1x22}
    promql_expr_test:
      - {expr: &firing 'ALERTS{alertstate="firing"} * 1', eval_time: 3m, exp_samples: []}
    alert_rule_test:
      - {alertname: CrossmixSiteDown, eval_time: 6m, exp_alerts: []}
      - alertname: CrossmixSiteDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {site: north, severity: warning}
            exp_annotations:
              summary: "north is not connected. Run `crossmix site check` there."
              runbook_url: docs/troubleshooting.md#crossmixsitedown
      - alertname: CrossmixClassMissing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {class: covid, severity: critical}
            exp_annotations:
              summary: "Training waits, since no site with covid is present."
              runbook_url: docs/troubleshooting.md#crossmixclassmissing
      - alertname: CrossmixSiteDeclining
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: west, state: declined, severity: warning}
            exp_annotations:
              summary: "west has not approved the study, or cannot take part. Its log says which."
              runbook_url: docs/troubleshooting.md#crossmixsitedeclining

  - name: only a run that is under way can stall
    interval: 1m
    input_series:
      - {series: 'crossmix_run_completed_rounds{instance="stuck"}', values: 0+10x5 50x30}
      - {series: 'crossmix_run_state{instance="stuck", state="training"}', values: 1x12 0x23}
      - {series: 'crossmix_run_state{instance="stuck", state="waiting"}', values: 0x12 1x23}
      - {series: 'crossmix_run_completed_rounds{instance="slow"}', values: 1x9 2x9 3x9}
      - {series: 'crossmix_run_state{instance="slow", state="training"}', values: 1x35}
      - {series: 'crossmix_run_completed_rounds{instance="done"}', values: 200x35}
      - {series: 'crossmix_run_state{instance="done", state="training"}', values: 0x35}
      - {series: 'crossmix_run_state{instance="done", state="finished"}', values: 1x35}
      - {series: 'crossmix_run_state{instance="awaits approval", state="waiting"}', values: 1x35}
    promql_expr_test:
      - {expr: *firing, eval_time: 18m, exp_samples: []}
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="CrossmixRunStalled", alertstate="firing", instance="stuck", severity="critical"}', value: 1}

  - name: a straggler is judged against the sites that train
    interval: 1m
    input_series:
      - {series: 'crossmix_site_compute_seconds_total{instance="a", site="slow"}', values: 0+55x30}
      - {series: 'crossmix_site_compute_seconds_total{instance="a", site="south"}', values: 0+10x30}
      - {series: 'crossmix_site_compute_seconds_total{instance="a", site="west"}', values: 0+12x30}
      - {series: 'crossmix_site_compute_seconds_total{instance="even", site="north"}', values: 0+55x30}
      - {series: 'crossmix_site_compute_seconds_total{instance="even", site="south"}', values: 0+45x30}
      - {series: 'crossmix_site_compute_seconds_total{instance="even", site="left"}', values: 90x30}
      - {series: 'crossmix_site_compute_seconds_total{instance="even", site="left too"}', values: 90x30}
      - {series: 'crossmix_site_compute_seconds_total{instance="hospital", site="alone"}', values: 0+59x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="CrossmixStraggler", alertstate="firing", instance="a", site="slow", severity="info"}', value: 1}

  - name: disks and certificates
    interval: 1m
    input_series:
      - {series: 'crossmix_site_disk_free_bytes{site="north"}', values: 2000000000x10}
      - {series: 'crossmix_site_disk_free_bytes{site="south"}', values: 90000000000x10}
      - {series: crossmix_coordinator_disk_free_bytes, values: 400000000x10}
      - {series: 'crossmix_coordinator_certificate_expiry_timestamp_seconds{instance="20 days"}', values: 1728000x10}
      - {series: 'crossmix_coordinator_certificate_expiry_timestamp_seconds{instance="61 days"}', values: 5270400x10}
    alert_rule_test:
      - alertname: CrossmixLowDisk
        eval_time: 5m
        exp_alerts:
          - exp_labels: {site: north, severity: warning}
            exp_annotations:
              summary: north has 2GB of free disk.
              runbook_url: docs/troubleshooting.md#crossmixlowdisk
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The coordinator has 400MB of free disk.
              runbook_url: docs/troubleshooting.md#crossmixlowdisk
      - alertname: CrossmixCertificateExpiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: 20 days, severity: warning}
            exp_annotations:
              summary: "The certificate was not renewed, and has under 30 days left. Read the log of `serve`."
              runbook_url: docs/troubleshooting.md#crossmixcertificateexpiring

  - name: processes die
    interval: 1m
    input_series:
      - {series: 'crossmix_run_state{state="failed"}', values: 0 1x10}
      - {series: crossmix_coordinator_serving, values: 1 0x10}
      - {series: 'up{job="crossmix"}', values: 1 0x10}
      - {series: 'up{job="other"}', values: 0x11}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="CrossmixRunFailed", alertstate="firing", state="failed", severity="critical"}', value: 1}
          - {labels: '{alertname="CrossmixCoordinatorDown", alertstate="firing", severity="critical"}', value: 1}
          - {labels: '{alertname="CrossmixMetricsDown", alertstate="firing", job="crossmix", severity="warning"}', value: 1}

  - name: a finished run needs attention
    interval: 1m
    external_labels: {docs_url: "https://example.org/docs"}
    input_series:
      - {series: 'crossmix_run_shortcut_verdict{instance="a", verdict="found"}', values: 1x2}
      - {series: 'crossmix_run_shortcut_verdict{instance="b", verdict="found"}', values: 0x2}
      - {series: 'crossmix_run_shortcut_verdict{instance="b", verdict="not found"}', values: 1x2}
      - {series: 'crossmix_run_absent_evaluation_site{site="east"}', values: 1x2}
      - {series: 'crossmix_site_privacy_spent_epsilon{site="north"}', values: 7.4x2}
      - {series: 'crossmix_site_privacy_limit_epsilon{site="north"}', values: 8x2}
      - {series: 'crossmix_site_privacy_spent_epsilon{site="south"}', values: 5.3x2}
      - {series: 'crossmix_site_privacy_limit_epsilon{site="south"}', values: 8x2}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="CrossmixShortcutFound", alertstate="firing", instance="a", verdict="found", severity="warning"}', value: 1}
          - {labels: '{alertname="CrossmixEvaluationSiteAbsent", alertstate="firing", site="east", severity="warning"}', value: 1}
          - {labels: '{alertname="CrossmixPrivacyBudgetLow", alertstate="firing", site="north", severity="info"}', value: 1}
    alert_rule_test:
      - alertname: CrossmixPrivacyBudgetLow
        eval_time: 1m
        exp_alerts:
          - exp_labels: {site: north, severity: info}
            exp_annotations:
              summary: north has spent 92.5% of its privacy budget.
              runbook_url: https://example.org/docs/troubleshooting.md#crossmixprivacybudgetlow
