# site or coordinator
role: site

# Build it from deploy/images/Dockerfile, and push it to your own registry.
image: ""
imagePullSecrets: []

# The volume with the keys, the cache and the results. Uninstalling keeps it.
state:
  size: 100Gi
  storageClassName: ""

resources:
  requests: {cpu: "2", memory: 4Gi}
nodeSelector: {}
tolerations: []
# More environment variables, such as HTTPS_PROXY.
env: {}

site:
  # --set-file site.invitation=invitation.toml
  invitation: ""
  # The coordinator's, as they read it out to you.
  fingerprint: ""
  # The claim that holds the scans. It is mounted read-only.
  scansClaim: ""
  # The number of a group that may read them, if not everybody may.
  scansGroup: null
  # Needs the site-cuda image and NVIDIA's device plugin.
  gpu: true
  # The number of GPUs that share each batch.
  gpuCount: 1
  # The size limit of /dev/shm, through which NCCL passes data between GPUs. What is used counts as memory.
  sharedMemory: 2Gi

coordinator:
  # The DNS name or IP address, and the port, that sites will call. TLS must reach the pod untouched.
  host: ""
  port: 8443
  service:
    type: LoadBalancer
    annotations: {}
  # --set-file coordinator.study=study.toml starts a job that trains it into runs/<run>, or resumes it.
  study: ""
  run: first

monitoring:
  # A PodMonitor and a PrometheusRule for the Prometheus Operator, and the dashboards for Grafana's sidecar.
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
  # The only namespace that may reach the metrics.
  namespace: monitoring
