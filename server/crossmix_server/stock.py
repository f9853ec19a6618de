"""Entry point that Flower app configs name: `crossmix_server.stock:app`."""

from crossmix_server.runtime.superlink_app import app

__all__ = ["app"]
