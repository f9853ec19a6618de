"""Flower's Fleet API, which a site calls."""

from base64 import b64encode
from datetime import datetime

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, TIMESTAMP_HEADER
from flwr.proto import fleet_pb2, heartbeat_pb2
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import sign_message

__all__ = ["HEARTBEAT_MIN_INTERVAL", "fleet_pb2", "heartbeat_pb2"]


def build_auth_headers(
    key: EllipticCurvePrivateKey, public_key: bytes, signed_at: datetime
) -> dict[str, str]:
    """Return the HTTP headers that authenticate a node: its PEM public key and a signed timestamp."""
    timestamp = signed_at.isoformat()
    return {
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public_key).decode(),
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(sign_message(key, timestamp.encode())).decode(),
        TIMESTAMP_HEADER: timestamp,
    }
