# Copy this file to alertmanager.local.yml, fill in a receiver, name it under `route`,
# and add ALERT_ROUTES=alertmanager.local.yml to .env.
route:
  receiver: nobody # or email, or webhook
  group_by: [alertname]
  group_wait: 30s
  repeat_interval: 12h

receivers:
  - name: nobody
  - name: email
    email_configs:
      - to: you@example.org
        from: crossmix@example.org
        smarthost: mail.example.org:587
        # auth_username: crossmix
        # auth_password: ...
        send_resolved: true
  - name: webhook
    webhook_configs:
      - url: https://hooks.example.org/crossmix

# Report the cause, and not also its effects.
inhibit_rules:
  - source_matchers: [alertname=CrossmixCoordinatorDown]
    target_matchers: ['alertname=~"Crossmix(SiteDown|ClassMissing|RunStalled)"']
    equal: [instance]
  - source_matchers: [alertname=CrossmixClassMissing]
    target_matchers: [alertname=CrossmixRunStalled]
    equal: [instance]
