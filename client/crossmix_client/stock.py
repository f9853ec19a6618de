"""Entry point that Flower app configs name: `crossmix_client.stock:app`."""

from crossmix_client.runtime.supernode_app import app

__all__ = ["app"]
