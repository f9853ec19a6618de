"""Which admitted sites are connected to the SuperLink, whether or not a run is active."""

from contextlib import closing
from dataclasses import dataclass

import httpx

from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.transport.flower_compat.runtime import control_pb2 as control
from crossmix_common.transport.http import ProtobufClient, TransportError
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.transport.probes import PROBE_TIMEOUT_S, open_socket_path

MAX_RESPONSE_BYTES = 16 << 20


@dataclass(frozen=True)
class SiteConnection:
    site: str
    key_fingerprint: str
    connected: bool
    since: str | None
    """When the site last connected or disconnected, in ISO 8601. None if not since the SuperLink started."""


def list_connections(home: CoordinatorStateDirectory) -> list[SiteConnection]:
    """Ask the SuperLink for the state of every admitted site."""
    with open_socket_path(home) as path:
        transport = httpx.HTTPTransport(verify=False, uds=path)
        client = ProtobufClient(transport, "http://superlink", max_response_bytes=MAX_RESPONSE_BYTES)
        try:
            with closing(client):
                response = client.call_route(
                    "control/list-nodes",
                    control.ListNodesRequest(),
                    control.ListNodesResponse,
                    {},
                    PROBE_TIMEOUT_S,
                )
        except TransportError:
            raise CrossmixError(
                f"No coordinator is serving from {home.path}, so no site is connected. "
                "Start `crossmix coordinator serve`."
            ) from None
    nodes = {node.public_key: node for node in response.nodes_info if node.status != "unregistered"}
    connections = []
    for site, key in home.read_admitted_keys().items():
        node = nodes.get(key)
        connected = node is not None and node.status == "online"
        since = node and (node.last_activated_at if connected else node.last_deactivated_at)
        connections.append(SiteConnection(site, keys.compute_fingerprint(key), connected, since or None))
    return connections
