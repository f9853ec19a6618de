groups:
  - name: crossmix
    rules:
      - alert: CrossmixSiteDown
        expr: crossmix_site_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} is not connected. Run `crossmix site check` there."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixsitedown'

      - alert: CrossmixSiteDeclining
        expr: crossmix_site_state{state="declined"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has not approved the study, or cannot take part. Its log says which."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixsitedeclining'

      - alert: CrossmixClassMissing
        expr: crossmix_run_quorum_sites == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Training waits, since no site with {{ $labels.class }} is present."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixclassmissing'

      # There are no rounds until every site has joined, so waiting for approvals is not a stall.
      - alert: CrossmixRunStalled
        expr: >-
          changes(crossmix_run_completed_rounds[5m]) == 0
          and ignoring (state) crossmix_run_state{state=~"waiting|training|scoring"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No round has ended for 15 minutes. `crossmix coordinator status` says who is awaited."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixrunstalled'

      - alert: CrossmixRunFailed
        expr: crossmix_run_state{state="failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The run has failed or its process has died. The command that started it resumes it."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixrunfailed'

      # Busy for over half of the time, and for over twice as long as the median site that trains.
      - alert: CrossmixStraggler
        expr: >-
          rate(crossmix_site_compute_seconds_total[10m]) > 0.5
          > on (job, instance) group_left
          2 * quantile by (job, instance) (0.5, rate(crossmix_site_compute_seconds_total[10m]) > 0)
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.site }} takes over twice as long as most sites for a round. Check its GPU."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixstraggler'

      - alert: CrossmixLowDisk
        expr: crossmix_site_disk_free_bytes < 5e9 or crossmix_coordinator_disk_free_bytes < 5e9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.site "The coordinator" }} has {{ humanize $value }}B of free disk.'
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixlowdisk'

      - alert: CrossmixCertificateExpiring
        expr: crossmix_coordinator_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate was not renewed, and has under 30 days left. Read the log of `serve`."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixcertificateexpiring'

      - alert: CrossmixCoordinatorDown
        expr: crossmix_coordinator_serving == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The SuperLink does not answer. Start `crossmix coordinator serve`."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixcoordinatordown'

      - alert: CrossmixMetricsDown
        expr: up{job="crossmix"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The site or monitor at {{ $labels.instance }} is down, so no other alert can fire."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixmetricsdown'

      - alert: CrossmixShortcutFound
        expr: crossmix_run_shortcut_verdict{verdict="found"} == 1
        labels: {severity: warning}
        annotations:
          summary: "The audit found that the model has learned the scanner. Read the run's report before using it."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixshortcutfound'

      - alert: CrossmixEvaluationSiteAbsent
        expr: crossmix_run_absent_evaluation_site == 1
        labels: {severity: warning}
        annotations:
          summary: "The run ended without {{ $labels.site }}, so its external validation is missing."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixevaluationsiteabsent'

      - alert: CrossmixPrivacyBudgetLow
        expr: crossmix_site_privacy_spent_epsilon / crossmix_site_privacy_limit_epsilon > 0.9
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.site }} has spent {{ humanizePercentage $value }} of its privacy budget."
          runbook_url: '{{ or $externalLabels.docs_url "docs" }}/troubleshooting.md#crossmixprivacybudgetlow'
