"""Sites and a SuperLink as real processes, without the gateway."""

import logging
import os
import signal
import threading

import httpx
import psutil
import pytest

from crossmix_client.transport.agent import run_agent
from crossmix_client.transport.app import build_client_app
from crossmix_common.core.errors import CrossmixError
from crossmix_server.transport import grid
from crossmix_server.transport.supervisor import run_services
from support.transport_harness import (
    TransportHarness,
    collect_replies,
    find_failed_check,
    send_and_receive,
    wait_for_nodes,
    wait_until,
)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with TransportHarness(tmp_path_factory.mktemp("faults")) as federation:
        federation.sites = {name: federation.create_site(name) for name in "ab"}
        federation.agents = {name: federation.start_site(site) for name, site in federation.sites.items()}
        [federation.link] = federation.enter_context(run_services(federation.home, gateway=False))
        yield federation


def test_each_site_gets_its_own_body_across_flower_runs(federation, monkeypatch):
    monkeypatch.setattr(grid, "MESSAGES_PER_RUN", 6)

    @federation.run_app
    def run_checks(dispatcher):
        nodes = wait_for_nodes(dispatcher, "a", "b")
        for size in range(10):
            bodies = {node: os.urandom(size**6) for node in nodes}
            assert send_and_receive(dispatcher, bodies) == bodies

    wait_until((federation.sites["a"].path / "contact").exists)


def test_an_exception_in_the_app_fails_only_that_request(federation):
    @federation.run_app
    def run_checks(dispatcher):
        a, b = wait_for_nodes(dispatcher, "a", "b")
        assert send_and_receive(dispatcher, {a: b"fail", b: b"fine"}) == {a: None, b: b"fine"}
        assert send_and_receive(dispatcher, {a: b"fine", 12345: b"nobody"}) == {a: b"fine", 12345: None}


@pytest.mark.parametrize("others_waiting", [False, True])
def test_a_new_request_supersedes_the_pending_one(federation, others_waiting):
    @federation.run_app
    def run_checks(dispatcher):
        a, b = wait_for_nodes(dispatcher, "a", "b")
        dispatcher.send({a: b"sleep 0.5"} | ({b: b"sleep 0.7"} if others_waiting else {}))
        assert dispatcher.receive(0.1) == {}
        dispatcher.send({a: b"new"})
        assert collect_replies(dispatcher, [a])[a] == b"new"


def test_a_frozen_site_times_out_and_a_slow_one_does_not(federation):
    frozen = federation.agents["b"].process

    @federation.run_app
    def run_checks(dispatcher):
        a, b = wait_for_nodes(dispatcher, "a", "b")
        frozen.send_signal(signal.SIGSTOP)
        try:
            assert send_and_receive(dispatcher, {a: b"sleep 13", b: b"x"}) == {a: b"sleep 13", b: None}
            assert dispatcher.get_online_nodes() == {a}
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert wait_for_nodes(dispatcher, "a", "b") == [a, b]


def test_a_killed_site_reconnects_before_its_heartbeat_timeout(federation):
    site = federation.sites["b"]
    (site.path / "sleeping").unlink(missing_ok=True)

    @federation.run_app
    def run_checks(dispatcher):
        [b] = wait_for_nodes(dispatcher, "b")
        dispatcher.send({b: b"sleep 1000"})
        wait_until((site.path / "sleeping").exists)
        federation.agents["b"].kill_group()
        federation.agents["b"] = federation.start_site(site)
        assert collect_replies(dispatcher, [b]) == {b: None}
        assert wait_for_nodes(dispatcher, "b") == [b]


def test_a_run_outlives_the_superlink(federation):
    @federation.run_app
    def run_checks(dispatcher):
        a, b = wait_for_nodes(dispatcher, "a", "b")
        dispatcher.send({a: b"sleep 1"})
        os.kill(federation.link.pid, signal.SIGKILL)
        assert collect_replies(dispatcher, [a]) == {a: None}
        assert not dispatcher.get_online_nodes() & {a, b}
        bodies = dict.fromkeys(wait_for_nodes(dispatcher, "a", "b"), b"again")
        assert send_and_receive(dispatcher, bodies) == bodies


def test_a_state_directory_allows_one_run_one_server_and_one_agent(federation):
    @federation.run_app
    def run_checks(dispatcher):
        wait_for_nodes(dispatcher, "a")
        with pytest.raises(CrossmixError, match="Another run"):
            federation.run_app(print)

    with pytest.raises(CrossmixError, match="already serving"), run_services(federation.home, gateway=False):
        pass
    with pytest.raises(CrossmixError, match="already running"):
        run_agent(build_client_app(lambda body, context: body), federation.sites["a"])


def test_only_the_sites_routes_listen_and_only_on_loopback(federation):
    wait_until(lambda: find_failed_check(federation.sites["a"]) is None)
    sockets = psutil.Process(federation.link.pid).net_connections("inet")
    assert {socket.laddr for socket in sockets} == {("127.0.0.1", federation.home.address.port)}
    url = federation.home.create_invitation("a").url
    for route in ("control/register-node", "runtime/acquire-task", "fleet/get-fab"):
        assert httpx.post(f"{url}/v1/{route}", verify=False, trust_env=False).status_code == 404


def test_a_run_waits_for_a_coordinator_whose_processes_all_exit(tmp_path, caplog):
    federation, nodes = TransportHarness(tmp_path), []
    run = threading.Thread(
        target=federation.run_app,
        args=[lambda dispatcher: nodes.append(dispatcher.get_online_nodes())],
        daemon=True,
    )
    with caplog.at_level(logging.WARNING):
        run.start()
        wait_until(lambda: "No coordinator is serving" in caplog.text)
    with run_services(federation.home, gateway=False) as [link]:
        run.join(60)
    assert nodes == [set()]
    assert not psutil.pid_exists(link.pid)
