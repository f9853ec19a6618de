import http.server
import os
import ssl
import threading
from contextlib import closing

import httpx
import pytest

from crossmix_common.transport.flower_compat.messages import message_pb2 as pb
from crossmix_common.transport.http import SOCKET_OPTIONS, ProtobufClient, TransportError
from crossmix_lab.simulation.shaped_link import ShapedLink
from crossmix_server.state.directory import CoordinatorStateDirectory


@pytest.mark.parametrize(("status", "cause"), [(200, "too large"), (307, "HTTP 307")])
def test_a_redirect_or_an_oversized_response_is_an_error(status, cause):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(bytes(2000 if status == 200 else 0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = ProtobufClient(
            httpx.HTTPTransport(), f"http://127.0.0.1:{server.server_port}", max_response_bytes=1000
        )
        with pytest.raises(TransportError, match=cause):
            client.call_route("fleet/pull-object", pb.PullObjectRequest(), pb.PullObjectResponse, {})


@pytest.fixture
def tls_server(tmp_path):
    """Reads a whole request, unless its path ends in `stall`. Over TLS, one write can span the body."""
    home = CoordinatorStateDirectory.create_or_update(tmp_path, "127.0.0.1", 8443)
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            if self.path.endswith("stall"):
                finished.wait()
                return
            self.server.request_body = self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(home.server_file)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.trust = ssl.create_default_context(cafile=home.authority_file)
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield server
        finished.set()


def upload_request(server, port, route, request):
    transport = httpx.HTTPTransport(server.trust, socket_options=SOCKET_OPTIONS)
    with closing(ProtobufClient(transport, f"https://127.0.0.1:{port}", max_response_bytes=1000)) as client:
        client.call_route(route, request, pb.PushObjectResponse, {}, timeout_s=1.5)


def test_an_upload_may_take_longer_than_the_timeout_while_it_makes_progress(tls_server):
    request = pb.PushObjectRequest(object_content=os.urandom(4 << 20))
    with ShapedLink(tls_server.server_port, megabits_per_s=10, round_trip_s=0.04) as link:
        upload_request(tls_server, link.port, "push-object", request)
    assert tls_server.request_body == request.SerializeToString()


def test_a_stalled_upload_times_out_with_its_cause(tls_server):
    request = pb.PushObjectRequest(object_content=bytes(32 << 20))
    with pytest.raises(TransportError, match=r"stall: the upload made no progress for 1\.5 s"):
        upload_request(tls_server, tls_server.server_port, "stall", request)
