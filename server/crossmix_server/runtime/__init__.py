"""The run controller, health checks and metrics."""
