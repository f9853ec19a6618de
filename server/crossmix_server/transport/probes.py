"""Connecting to the SuperLink's private socket, and checking that it and the gateway respond."""

import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from crossmix_common.core.errors import CrossmixError
from crossmix_server.state.directory import CoordinatorStateDirectory

MAX_SOCKET_PATH_BYTES = 100
PROBE_TIMEOUT_S = 5


@contextmanager
def open_socket_path(home: CoordinatorStateDirectory) -> Iterator[str]:
    """Yield a path to the socket within `MAX_SOCKET_PATH_BYTES`, however long the directory's path is."""
    home.create_runtime_directory()
    if len(os.fsencode(home.socket)) <= MAX_SOCKET_PATH_BYTES:
        yield str(home.socket)
        return
    if not os.path.isdir("/proc/self/fd"):  # noqa: PTH112
        raise CrossmixError(f"The path {home.path} is too long for a socket. Choose a shorter one.")
    directory = os.open(home.runtime, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{directory}/{home.socket.name}"
    finally:
        os.close(directory)


def is_serving(home: CoordinatorStateDirectory) -> bool:
    """Return whether the SuperLink responds. The kernel accepts connections even for a frozen process."""
    with open_socket_path(home) as path, socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(PROBE_TIMEOUT_S)
        try:
            probe.connect(path)
            probe.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return bool(probe.recv(1))
        except OSError:
            return False


def probe_handshake(home: CoordinatorStateDirectory) -> OSError | None:
    """Return the error of a TLS handshake with the local gateway, or None if it succeeds."""
    address, trust = home.address, ssl.create_default_context(cafile=home.authority_file)
    interface = "127.0.0.1" if address.interfaces[0] == "0.0.0.0" else address.interfaces[0]
    try:
        with socket.create_connection((interface, address.local_port), PROBE_TIMEOUT_S) as connection:
            trust.wrap_socket(connection, server_hostname=address.host).close()
    except OSError as error:
        return error
    return None
