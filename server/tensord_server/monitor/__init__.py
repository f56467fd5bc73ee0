"""What `--http` serves: Prometheus metrics, a health check and one read-only page."""

from tensord_server.monitor.site import Monitor

__all__ = ["Monitor"]
