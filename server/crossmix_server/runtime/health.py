"""Whether the coordinator can serve its sites, checked from another process on its machine."""

from collections.abc import Iterator

from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.transport.probes import is_serving, probe_handshake


def check_health(home: CoordinatorStateDirectory) -> Iterator[str]:
    """Yield a message for each problem."""
    if not is_serving(home):
        yield "The SuperLink does not answer. Start `crossmix coordinator serve`, or read its log."
    elif error := probe_handshake(home):
        yield (
            f"The TLS handshake with the gateway on port {home.address.local_port} failed ({error}). "
            "Read the log of `crossmix coordinator serve`."
        )
