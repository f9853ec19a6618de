"""Running a ServerApp in this process, on the SuperLink of `crossmix coordinator serve`."""

import sys
from contextlib import closing

import httpx
from flwr.serverapp import ServerApp

from crossmix_common.core import locks
from crossmix_common.transport.http import KEEP_ALIVE_S, ProtobufClient
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.transport.grid import SuperLinkGrid
from crossmix_server.transport.probes import open_socket_path


def run_server_app(app: ServerApp, home: CoordinatorStateDirectory) -> None:
    """Wait for the SuperLink, then run `app`. During an outage, pending requests get error replies."""
    with open_socket_path(home) as path:
        busy_message = f"Another run is using the coordinator at {home.path}. Wait for it, or stop it."
        lock = locks.acquire_lock(home.runtime / "run.lock", busy_message)
        transport = httpx.HTTPTransport(False, uds=path, limits=httpx.Limits(keepalive_expiry=KEEP_ALIVE_S))
        with (
            lock,
            closing(ProtobufClient(transport, "http://superlink", max_response_bytes=sys.maxsize)) as client,
        ):
            SuperLinkGrid(client).run_app(app)
