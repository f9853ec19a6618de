"""Through the nginx that `crossmix coordinator serve` starts."""

import os
import select
import signal
import socket
import socketserver
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime, timedelta
from http.client import HTTPSConnection

import httpx
import psutil
import pytest

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.transport import fleet as fleet_module
from crossmix_client.transport.diagnostics import diagnose_connection
from crossmix_client.transport.fleet import FleetClient
from crossmix_common.core.errors import CrossmixError
from crossmix_common.transport.chunking import CHUNK_BYTES, MAX_CHUNKS, MAX_REQUEST_BYTES
from crossmix_common.transport.flower_compat.fleet import fleet_pb2 as pb
from crossmix_common.transport.http import HttpStatusError
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_lab.simulation.shaped_link import ShapedLink
from crossmix_server.runtime.health import check_health
from crossmix_server.state import certificates, gateway_config
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.transport.supervisor import run_services
from support.transport_harness import (
    TransportHarness,
    collect_replies,
    find_failed_check,
    send_and_receive,
    wait_for_nodes,
    wait_until,
)

SERVE = [sys.executable, "-c", "from crossmix.main import main; main()", "coordinator", "serve", "--home"]


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with TransportHarness(tmp_path_factory.mktemp("gateway"), "localhost") as federation:
        try:
            gateway_config.build_command(federation.home.gateway)
        except CrossmixError:
            pytest.skip("nginx is not installed")
        federation.a = federation.create_site("a")
        federation.start_site(federation.a, "https_proxy=")
        federation.serve = psutil.Process(federation.start_process(*SERVE, federation.home.path).process.pid)
        wait_until(lambda: find_failed_check(federation.a) is None)
        yield federation


@pytest.fixture(autouse=True, scope="module")
def clear_proxy_variables():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


@pytest.fixture
def client(federation):
    invitation = federation.a.invitation
    trust = ssl.create_default_context(cadata=invitation.authority)
    with httpx.Client(base_url=invitation.url, verify=trust) as client:
        client.headers["content-type"] = "application/protobuf"
        yield client


@pytest.fixture
def proxy(federation):
    """A CONNECT proxy that requires a password, and connects only to this federation."""
    target, tunnels = f"localhost:{federation.home.address.port}", []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            head = b""
            while (line := self.rfile.readline()).strip():
                head += line
            if not head.startswith(f"CONNECT {target} ".encode()) or b"Basic aXQ6c2VjcmV0" not in head:
                self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
                return
            tunnels.append(head)
            with (
                suppress(OSError),
                socket.create_connection(("127.0.0.1", federation.home.address.port)) as upstream,
            ):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {upstream: self.connection, self.connection: upstream}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.tunnels = True, tunnels
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def find_nginx(federation):
    return next((child for child in federation.serve.children() if child.name() == "nginx"), None)


def test_bodies_of_any_size_round_trip_and_stay_off_the_disk(federation):
    marker = b"a payload marker"

    @federation.run_app
    def run_checks(dispatcher):
        [a] = wait_for_nodes(dispatcher, "a")
        for size in (0, CHUNK_BYTES, CHUNK_BYTES + 16, 4 * CHUNK_BYTES):
            body = marker * (size // len(marker))  # chunks repeat, too
            assert send_and_receive(dispatcher, {a: body})[a] == body

    assert not [
        file for file in federation.home.path.rglob("*") if file.is_file() and marker in file.read_bytes()
    ]


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/register-node",
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/runtime/push-messages",
        "/v1/fleet/register-node",
        "/v1/fleet/get-fab",
        "/v1/fleet/%2e%2e/control/list-nodes",
        "/docs",
    ],
)
def test_other_routes_are_closed(client, path):
    response = client.post(path)
    assert (response.status_code, "nginx" in response.text) == (404, True)


def test_unsigned_and_oversized_requests_are_rejected(client):
    for route in gateway_config.SITE_ROUTES:
        assert client.post(f"/v1/fleet/{route}").status_code == 401
    assert client.post("/v1/fleet/push-messages", content=b"\xff\xff").status_code == 400
    assert client.get("/v1/fleet/pull-messages").status_code == 403
    assert client.post("/v1/fleet/activate-node", content=bytes(5000)).status_code == 413
    assert client.post("/v1/fleet/push-object", content=bytes(MAX_REQUEST_BYTES + 1)).status_code == 413


def test_a_flood_is_rejected_and_other_sites_are_not(federation):
    trust, statuses = ssl.create_default_context(cadata=federation.a.invitation.authority), set()

    def send_flood(_):
        with closing(HTTPSConnection("localhost", federation.home.address.port, context=trust)) as connection:
            for _ in range(30):
                connection.request("POST", "/v1/fleet/pull-object", headers={"flwr-public-key": "flood"})
                (response := connection.getresponse()).read()
                statuses.add(response.status)
                if 429 in statuses:
                    return

    with ThreadPoolExecutor(80) as pool:
        list(pool.map(send_flood, range(80)))
    assert statuses == {401, 429}
    assert find_failed_check(federation.a) is None


def test_only_the_gateway_has_a_port_and_nothing_calls_out(federation):
    for process in [federation.serve, *federation.serve.children(recursive=True)]:
        ends = {connection.laddr for connection in process.net_connections("inet")}
        assert ends <= ({("127.0.0.1", federation.home.address.port)} if process.name() == "nginx" else set())
    assert federation.home.runtime.stat().st_mode & 0o777 == 0o700


def test_admission_and_revocation_work_while_serving(federation):
    site = federation.create_site("newcomer", admitted=False)
    with closing(FleetClient(site)) as fleet:
        assert find_failed_check(site) == "enrolment"
        with pytest.raises(HttpStatusError):
            fleet.activate_node()
        for _ in range(2):
            federation.create_site("newcomer")
            wait_until(lambda: find_failed_check(site) is None)
            node = fleet.activate_node()
            federation.home.revoke_site("newcomer")
            wait_until(lambda: find_failed_check(site) == "enrolment")
            with pytest.raises(HttpStatusError, match="401"):
                fleet.call_route(
                    "pull-messages", pb.PullMessagesRequest(node={"node_id": node}), pb.PullMessagesResponse
                )


@pytest.mark.parametrize(
    ("metadata_changes", "chunks"),
    [({"src_node_id": 1, "reply_to_message_id": ""}, 0), ({"src_node_id": 7}, 0), ({}, MAX_CHUNKS + 1)],
    ids=["a request", "another site's reply", "too large"],
)
def test_a_site_can_push_only_its_own_reply(federation, metadata_changes, chunks):
    site = federation.create_site("rogue")
    wait_until(lambda: find_failed_check(site) is None)
    with closing(FleetClient(site)) as fleet:
        node = fleet.activate_node()
        metadata = {
            "message_id": "a" * 64,
            "src_node_id": node,
            "reply_to_message_id": "b" * 64,
        } | metadata_changes
        request = pb.PushMessagesRequest(
            node={"node_id": node},
            messages_list=[{"metadata": metadata, "content": {}}],
            message_object_trees=[{"object_id": "a" * 64, "children": [{"object_id": "c" * 64}] * chunks}],
        )
        with pytest.raises(HttpStatusError, match="403") as rejection:
            fleet.call_route("push-messages", request, pb.PushMessagesResponse)
        assert rejection.value.code is None  # rejected before Flower saw it
        fleet.call_route("deactivate-node", pb.DeactivateNodeRequest(node_id=node), pb.DeactivateNodeResponse)


def test_a_site_works_through_a_proxy(federation, proxy):
    agent = federation.start_site(
        federation.create_site("b"), f"HTTPS_PROXY=http://it:secret@{proxy.address}"
    )

    @federation.run_app
    def run_checks(dispatcher):
        [b], body = wait_for_nodes(dispatcher, "b"), os.urandom(1 << 20)
        assert send_and_receive(dispatcher, {b: body})[b] == body
        agent.process.send_signal(2)
        agent.process.wait(60)
        assert b not in dispatcher.get_online_nodes()

    assert proxy.tunnels


def test_a_slow_link_carries_chunked_messages_and_a_failed_upload_is_logged(federation, tmp_path):
    """With CROSSMIX_TEST_MEGABITS=0.5, each chunk takes over twice `TIMEOUT_S`."""
    megabits_per_s, log_path = float(os.environ.get("CROSSMIX_TEST_MEGABITS", "50")), tmp_path / "site.log"
    with ShapedLink(federation.home.address.port, megabits_per_s, 0.04) as link, log_path.open("w") as log:
        agent = federation.start_site(federation.create_site("slow", port=link.port), output=log)

        @federation.run_app
        def run_checks(dispatcher):
            [node], body = wait_for_nodes(dispatcher, "slow"), os.urandom(CHUNK_BYTES + 1)
            dispatcher.send({node: body})
            assert wait_until(lambda: dispatcher.receive(1), timeout_s=300) == {node: body}
            assert "Could not" not in log_path.read_text()

            uploaded_bytes = link.upload.byte_count
            dispatcher.send({node: body[::-1]})
            wait_until(lambda: link.upload.byte_count > uploaded_bytes + CHUNK_BYTES // 16, timeout_s=300)
            link.reset_connections()
            assert collect_replies(dispatcher, [node]) == {node: None}
            wait_until(lambda: "Could not send a reply to the coordinator (" in log_path.read_text())
            agent.process.send_signal(signal.SIGINT)
            agent.process.wait(60)


def test_diagnosis_names_the_proxy_but_not_its_password(federation, proxy, monkeypatch):
    for address in (
        f"it:wrong@{proxy.address}",
        f"it:wrong@127.0.0.1:{find_free_port()}",
        "ftp://it:wrong@127.0.0.1",
    ):
        monkeypatch.setenv("HTTPS_PROXY", address)
        assert find_failed_check(federation.a) == "proxy"
        assert "wrong" not in str(diagnose_connection(federation.a))
    monkeypatch.setenv("NO_PROXY", "localhost")
    assert find_failed_check(federation.a) is None


@pytest.mark.parametrize(("skew_s", "words"), [(120, "ahead of"), (-900, "behind")])
def test_diagnosis_names_the_clock(federation, monkeypatch, skew_s, words):
    class Skewed(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(seconds=skew_s)

    monkeypatch.setattr(fleet_module, "datetime", Skewed)
    monkeypatch.setattr(sys.modules[diagnose_connection.__module__], "datetime", Skewed)
    last = diagnose_connection(federation.a)[-1]
    assert (last.name, last.ok, words in last.message) == ("clock", False, True)


def test_diagnosis_names_dns_tcp_and_certificate(federation, tmp_path, monkeypatch):
    def create_unknown_site(port):
        site = SiteStateDirectory(tmp_path / f"site{port}")
        site.join_coordinator(
            CoordinatorStateDirectory.create_or_update(
                tmp_path / str(port), "localhost", port
            ).create_invitation("a")
        )
        return site

    def fail_lookup(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    assert find_failed_check(create_unknown_site(find_free_port())) == "tcp"
    assert find_failed_check(create_unknown_site(federation.home.address.port)) == "certificate"
    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    assert find_failed_check(federation.a) == "dns"


def test_diagnosis_does_not_disturb_the_agent(federation):
    @federation.run_app
    def run_checks(dispatcher):
        [a] = wait_for_nodes(dispatcher, "a")
        dispatcher.send({a: b"sleep 1.5"})
        names = [check.name for check in diagnose_connection(federation.a) if check.ok]
        assert names == ["dns", "tcp", "certificate", "clock", "enrolment"]
        assert dispatcher.receive(60) == {a: b"sleep 1.5"}


def test_an_ageing_certificate_is_renewed_under_the_same_invitations(federation, monkeypatch):
    def fetch_certificate():
        with suppress(OSError):
            return ssl.get_server_certificate(("127.0.0.1", federation.home.address.port)).encode()

    before = fetch_certificate()
    monkeypatch.setattr(certificates, "SERVER_VALIDITY", timedelta(days=10))
    CoordinatorStateDirectory.create_or_update(
        federation.home.path, "localhost", federation.home.address.port
    )
    wait_until(lambda: federation.home.certificate_expiry.timestamp() > time.time() + 300 * 86400)
    wait_until(
        lambda: (
            (now := fetch_certificate()) and now != before and now in federation.home.server_file.read_bytes()
        )
    )
    federation.run_app(lambda dispatcher: wait_for_nodes(dispatcher, "a"))


def test_a_dead_gateway_is_restarted(federation):
    dead = wait_until(lambda: find_nginx(federation))
    dead.kill()
    wait_until(lambda: find_nginx(federation) not in (None, dead))
    wait_until(lambda: find_failed_check(federation.a) is None)
    federation.run_app(lambda dispatcher: wait_for_nodes(dispatcher, "a"))


def test_a_frozen_gateway_is_restarted(tmp_path, federation, monkeypatch):
    monkeypatch.setattr("crossmix_server.transport.probes.PROBE_TIMEOUT_S", 0.5)
    monkeypatch.setattr("crossmix_server.transport.supervisor.PROBE_S", 0.1)
    monkeypatch.setattr("crossmix_server.transport.supervisor.FROZEN_PROBES", 2)
    home = TransportHarness(tmp_path).home
    with run_services(home, gateway=True) as (_, nginx):
        wait_until(lambda: not list(check_health(home)))
        frozen = nginx.child
        os.killpg(frozen.process.pid, signal.SIGSTOP)
        wait_until(lambda: nginx.child is not frozen and not list(check_health(home)))
        assert not frozen.alive


def test_nothing_outlives_a_killed_serve(federation):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    family = federation.serve.children(recursive=True)
    children = [
        child for child in family if os.getpgid(child.pid) != federation.serve.pid
    ]  # excludes the watchdog
    assert len(children) >= 3
    federation.serve.kill()
    wait_until(lambda: not any(map(is_running, children)))
    assert find_failed_check(federation.a) == "tcp"
