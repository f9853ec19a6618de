import os
import shutil
import time

import pytest
import torch
from filelock import FileLock

from crossmix_client.runtime import health
from crossmix_client.runtime.gpu_watch import exit_on_gpu_failure
from crossmix_client.runtime.metrics import SiteMetrics
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.protocol.messages.setup import Ack, IdentityResponse, Rejection, RejectionCode
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_server.runtime.health import check_health
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.transport.supervisor import run_services
from support.deploy_tools import find_program
from support.tiny import run_crossmix


@pytest.fixture
def running(tmp_path):
    """The state directory of a site that runs on the CPU."""
    home = SiteStateDirectory.create_or_open(tmp_path / "site", "north")
    health.HeartbeatFile(home).start(gpu=False)
    with FileLock(home.path / "agent.lock"):
        yield home


def test_a_silent_coordinator_is_no_reason_to_restart(running, monkeypatch):
    assert run_crossmix("site", "health", "--liveness", "--home", running.path).returncode == 0
    result = run_crossmix("site", "health", "--home", running.path)
    assert result.returncode == 1 and "has not answered" in result.stderr
    health.HeartbeatFile(running).record_contact()
    assert not list(health.check_readiness(running))
    later = time.time() + health.HEARTBEAT_TIMEOUT_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert "has not answered" in next(health.check_readiness(running))


def test_a_full_disk_and_a_broken_policy_are_named(running, monkeypatch):
    health.HeartbeatFile(running).record_contact()
    (running.path / "policy.toml").write_text("version = 1\nmin_patient = 3")
    monkeypatch.setattr(health, "MIN_FREE_BYTES", shutil.disk_usage(running.path).total)
    disk, policy = health.check_readiness(running)
    assert "is full" in disk and "Did you mean 'min_patients'" in policy


@pytest.mark.parametrize(
    ("script", "lost"),
    [
        ("echo 'GPU 0: NVIDIA A10 (UUID: GPU-0)'", False),
        ("echo 'Failed to initialize NVML: Unknown Error'; exit 255", True),
        ("echo 'No devices found.'", True),
        (None, True),
    ],
)
def test_a_site_that_has_lost_its_gpu_fails(running, tmp_path, monkeypatch, script, lost):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not list(health.check_liveness(running))
    health.HeartbeatFile(running).start(gpu=True)
    assert ["GPU has gone" in fault for fault in health.check_liveness(running)] == [True] * lost


def test_a_cuda_error_ends_the_site_and_other_errors_do_not(monkeypatch):
    def raise_cuda_error():
        raise RuntimeError("CUDA error: unspecified launch failure")

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    exit_on_gpu_failure(Rejection(code=RejectionCode.FAILED), 1)
    monkeypatch.setattr(torch.cuda, "synchronize", raise_cuda_error)
    with pytest.raises(SystemExit):
        exit_on_gpu_failure(Rejection(code=RejectionCode.FAILED), 1)


def test_a_site_shows_that_it_declines_until_it_takes_part(running):
    def get_state():
        return next(
            s.labels["state"] for s in metrics.collect_samples().families["site_state"].samples if s.value
        )

    metrics = SiteMetrics(running)
    assert get_state() == "absent"
    health.HeartbeatFile(running).record_contact()
    metrics.record_sent(Rejection(code=RejectionCode.NOT_APPROVED), 1)
    metrics.record_sent(IdentityResponse(site="north", key=b"", signature=b""), 1)
    assert get_state() == "declined"
    metrics.record_sent(Ack(), 1)
    assert get_state() == "ready"


def test_the_coordinator_is_healthy_only_with_superlink_and_gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    find_program("nginx")
    home = CoordinatorStateDirectory.create_or_update(tmp_path, "localhost", find_free_port())
    assert "SuperLink does not answer" in next(check_health(home))
    with run_services(home, gateway=True) as (_link, gateway):
        assert run_crossmix("coordinator", "health", "--home", tmp_path).returncode == 0
        monkeypatch.setattr(gateway, "_crash_count", 100)
        gateway.stop()
        assert "gateway" in next(check_health(home))
