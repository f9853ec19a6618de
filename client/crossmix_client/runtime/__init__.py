"""The site's request handler, its sessions, health checks and metrics."""
