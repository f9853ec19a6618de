"""The run's status record and its Prometheus metrics."""
