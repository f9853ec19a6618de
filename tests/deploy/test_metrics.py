import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import yaml

from crossmix.display.watching import create_status_callbacks
from crossmix_common.core.errors import CrossmixError
from crossmix_common.monitoring import prometheus
from crossmix_common.monitoring.status import RunStatus, SiteStatus
from crossmix_common.protocol.messages.rounds import Telemetry
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_server.runtime.controller import RunController
from crossmix_server.runtime.metrics import collect_run_samples
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.state.run_index import LAST_RUN
from crossmix_server.state.run_store import RunStore
from support.deploy_tools import (
    CROSSMIX,
    DEPLOY,
    MONITORING,
    fetch_page,
    scrape_metrics,
    start_process,
    wait_until,
)
from support.tiny import run_crossmix, tiny_study


def build_status(**values):
    return RunStatus(run="0" * 16, study="study", **values)


def test_what_does_not_apply_is_absent():
    telemetry = Telemetry(compute_s=1, wait_s=1, volumes=1, disk_free_bytes=5, epsilon_limit=8)
    sites = {"new": SiteStatus(), "cpu": SiteStatus(state="ready", telemetry=telemetry)}
    assert set(collect_run_samples(build_status(sites=sites)).families) == {
        *("run_info", "run_state", "site_connected", "site_state"),
        *("site_disk_free_bytes", "site_privacy_limit_epsilon"),
    }


def test_a_site_that_has_left_the_study_is_not_down(tmp_path, monkeypatch):
    earlier = build_status(sites={"gone": SiteStatus(), "kept": SiteStatus()})
    monkeypatch.setattr(RunStore, "create_status", lambda *_: earlier)
    resumed = RunController(tiny_study(), {"kept": b"key"}, RunStore(tmp_path)).status
    assert [each.labels for each in collect_run_samples(resumed).families["site_connected"].samples] == [
        {"site": "kept"}
    ]


def test_the_endpoint_outlives_the_run_by_two_scrapes(monkeypatch):
    monkeypatch.setattr(prometheus, "DEFAULT_SCRAPE_INTERVAL_S", 60)
    port, ended, name = find_free_port(), threading.Event(), 'a "quoted"} site'

    def run():
        with create_status_callbacks(port) as (_bar, export):
            export(build_status(state="finished", sites={name: SiteStatus(loss=0.5)}))
            ended.set()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run)
        assert ended.wait(60)
        listening = [
            each.laddr.ip for each in psutil.Process().net_connections() if each.laddr[1:] == (port,)
        ]
        assert listening == ["127.0.0.1"]
        for _ in range(2):
            with pytest.raises(TimeoutError):
                running.result(0.8)
            assert scrape_metrics(port)["site_loss", name] == 0.5
        running.result(60)
    with pytest.raises(httpx.ConnectError):
        fetch_page(port)


def test_the_endpoint_ends_when_nobody_scrapes(monkeypatch):
    monkeypatch.setattr(prometheus, "DEFAULT_SCRAPE_INTERVAL_S", 0.05)
    with create_status_callbacks(port := find_free_port()) as (_bar, export):
        export(build_status())
    with pytest.raises(httpx.ConnectError):
        fetch_page(port)


def test_a_busy_port_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as busy,
        pytest.raises(CrossmixError, match="another --metrics-port"),
        create_status_callbacks(busy.getsockname()[1]),
    ):
        pass


def test_the_monitor_follows_the_latest_run_and_sees_it_die(tmp_path):
    home, port = (
        CoordinatorStateDirectory.create_or_update(tmp_path / "home", "127.0.0.1", find_free_port()),
        find_free_port(),
    )
    directory = RunStore(tmp_path / "run")
    with start_process(
        *CROSSMIX, "coordinator", "monitor", "--home", home.path, "--metrics-port", port
    ) as monitor:
        before = wait_until(lambda: scrape_metrics(port))
        assert all(key[0].startswith("coordinator_") for key in before)
        assert before["coordinator_serving",] == 0
        assert (
            before["coordinator_certificate_expiry_timestamp_seconds",] == home.certificate_expiry.timestamp()
        )
        with directory.lock_for_study(tiny_study()):
            directory.write_status(build_status(state="training", sites={"north": SiteStatus(state="ready")}))
            (home.path / LAST_RUN).write_text(str(directory.path))
            during = scrape_metrics(port)
        assert during["run_state", "training"] == during["site_connected", "north"] == 1
        after = scrape_metrics(port)
        assert after["run_state", "failed"] == 1 and ("site_connected", "north") not in after
        directory.path.rename(tmp_path / "archived")
        assert scrape_metrics(port).keys() == before.keys() and not directory.path.exists()
        monitor.terminate()
        assert monitor.wait(60) == 0


def test_the_monitor_needs_a_state_directory(tmp_path):
    assert "is not a coordinator's home" in run_crossmix("coordinator", "monitor", "--home", tmp_path).stderr


def test_the_manual_lists_every_metric_and_alert():
    manual, rules = (
        (DEPLOY.parent / "docs/monitoring.md").read_text(),
        (MONITORING / "alerts.yml").read_text(),
    )
    assert set(re.findall(r"`((?:site|run|coordinator)_\w+)`", manual)) == set(prometheus.HELP)
    assert set(re.findall(r"Crossmix[A-Z]\w+", manual)) == set(re.findall(r"alert: (\w+)", rules))
    assert set(re.findall(r"crossmix_(\w+)", rules)) <= set(prometheus.HELP)


def test_every_alert_links_to_its_troubleshooting_entry():
    headings = re.findall(r"^### (\w+)$", (DEPLOY.parent / "docs/troubleshooting.md").read_text(), re.M)
    (group,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    assert sorted(headings) == sorted(rule["alert"] for rule in group["rules"])
    for rule in group["rules"]:
        assert rule["annotations"]["runbook_url"].endswith(f"/troubleshooting.md#{rule['alert'].lower()}")


def test_an_absent_evaluation_site_is_exported_after_the_run():
    samples = collect_run_samples(build_status(state="finished", absent_evaluation_sites=["east"]))
    (sample,) = samples.families["run_absent_evaluation_site"].samples
    assert (sample.labels, sample.value) == ({"site": "east"}, 1)
