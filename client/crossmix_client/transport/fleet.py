"""The site's end of Flower's Fleet API."""

import ssl
import urllib.request
from datetime import UTC, datetime

import httpx

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.enrollment import Invitation
from crossmix_common.transport.chunking import MAX_REQUEST_BYTES
from crossmix_common.transport.flower_compat.fleet import (
    HEARTBEAT_MIN_INTERVAL,
    build_auth_headers,
    fleet_pb2,
)
from crossmix_common.transport.http import KEEP_ALIVE_S, SOCKET_OPTIONS, TIMEOUT_S, ProtobufClient, Reply

ACTIVATION_TIMEOUT_S = 10.0


def find_proxy(invitation: Invitation) -> httpx.Proxy | None:
    """Return the proxy that HTTPS_PROXY and NO_PROXY select for this coordinator, if any."""
    url = urllib.request.getproxies().get("https")
    if not url or urllib.request.proxy_bypass(f"{invitation.host}:{invitation.port}"):
        return None
    try:
        proxy = httpx.Proxy(url if "://" in url else f"http://{url}")
        if proxy.url.scheme in ("http", "https") and proxy.url.host:
            return proxy
    except (ValueError, httpx.InvalidURL):
        pass
    raise CrossmixError(
        "HTTPS_PROXY is not an HTTP proxy's address. Write it like http://proxy.example:3128."
    )


class FleetClient:
    """Trusts only the authority in the invitation, and signs each request with the site's key."""

    def __init__(self, home: SiteStateDirectory) -> None:
        invitation, self._identity = home.invitation, home.identity
        self._public_key = keys.encode_public_key(self._identity)
        trust = ssl.create_default_context(cadata=invitation.authority)
        limits = httpx.Limits(keepalive_expiry=KEEP_ALIVE_S)
        transport = httpx.HTTPTransport(
            verify=trust, proxy=find_proxy(invitation), limits=limits, socket_options=SOCKET_OPTIONS
        )
        self._client = ProtobufClient(transport, invitation.url, max_response_bytes=MAX_REQUEST_BYTES)

    def call_route(
        self, route: str, request: object, reply: type[Reply], timeout_s: float = TIMEOUT_S
    ) -> Reply:
        """Send a signed request to `/v1/fleet/<route>`. See `ProtobufClient.call_route`."""
        headers = build_auth_headers(self._identity, self._public_key, datetime.now(UTC))
        return self._client.call_route(f"fleet/{route}", request, reply, headers, timeout_s)

    def activate_node(self, heartbeat_s: float = HEARTBEAT_MIN_INTERVAL) -> int:
        """Mark this site online at the SuperLink, and return its node id."""
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=heartbeat_s)
        return self.call_route(
            "activate-node", request, fleet_pb2.ActivateNodeResponse, ACTIVATION_TIMEOUT_S
        ).node_id

    def close(self) -> None:
        self._client.close()
