"""One run on real processes, through every kind of fault, must end as a simulation does."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import tomli_w
import torch
from safetensors.torch import load_file

from crossmix_client.privacy.audit_log import iter_verified_entries
from crossmix_client.privacy.minimums import NO_MINIMUMS
from crossmix_client.privacy.policy import edit_policy
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_lab.simulation.loopback import LoopbackFederation
from crossmix_lab.simulation.runner import simulate
from crossmix_server.state.run_store import RunStore
from crossmix_server.transport.supervisor import run_services
from support.local import fix_secret
from support.tiny import SETTINGS, run_crossmix

OUTAGE_S = float(os.environ.get("CROSSMIX_TEST_OUTAGE_S", "3"))
ROUNDS = 320


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's disk with prlimit")
@pytest.mark.timeout(400 + 2 * OUTAGE_S)
def test_a_run_survives_its_network(tmp_path, tiny_sites, monkeypatch):
    monkeypatch.setattr("crossmix_server.transport.supervisor.PROBE_S", 0.5)
    monkeypatch.setattr("crossmix_server.transport.supervisor.FROZEN_PROBES", 2)
    config, directory = tmp_path / "study.toml", RunStore(tmp_path / "run")
    config.write_text(
        tomli_w.dumps(SETTINGS | {"training": SETTINGS["training"] | {"rounds": ROUNDS, "local_steps": 1}})
    )
    study = StudyConfig.from_preset(config)

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while True:
            with suppress(CrossmixError):
                if condition(record := directory.read_status()):
                    return record
            assert time.monotonic() < deadline, directory.read_status()
            time.sleep(0.05)

    def moves_on():
        started_at = time.time()
        start = wait_until(lambda record: record.updated > started_at).round
        return wait_until(lambda record: record.state == "training" and record.round > start)

    def waits_for(text):
        return wait_until(lambda record: record.state == "waiting" and text in record.note)

    with LoopbackFederation(tmp_path, {site.name: site for site in tiny_sites.iterdir()}) as net:
        home = ("--home", net.coordinator.path)
        for site_home in net.homes.values():
            edit_policy(site_home.path, **NO_MINIMUMS)

        def start_training():
            command = [
                sys.executable,
                "-m",
                "crossmix",
                "coordinator",
                "train",
                "--config",
                config,
                "--out",
                directory.path,
                *home,
            ]
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            net.callback(lambda: process.kill() or process.wait())
            return process

        net.approve_study(study)
        for name, site in net.homes.items():  # the sites come first, and the SuperLink last
            fix_secret(site)
            net.start_site(name)
        run = start_training()
        with run_services(net.coordinator, gateway=False) as (superlink,):
            wait_until(lambda record: record.round > 0)
            net.children["north"].kill_group()
            net.start_site("north")
            # It is reported as lost or as restarted, by whether it had fetched its next message.
            wait_until(
                lambda record: sum(e.site == "north" and "joined" in e.text for e in record.events) > 1
            )
            moves_on()

            net.children["west"].process.send_signal(signal.SIGSTOP)
            waits_for("A sum needs 3 sites. west")
            assert "west lost its connection" in run_crossmix("coordinator", "status", *home).stdout
            net.children["west"].process.send_signal(signal.SIGCONT)
            moves_on()

            disk = psutil.Process(net.children["north"].process.pid)
            unlimited = disk.rlimit(psutil.RLIMIT_FSIZE)
            disk.rlimit(
                psutil.RLIMIT_FSIZE,
                ((net.homes["north"].path / "audit.jsonl").stat().st_size + 99, unlimited[1]),
            )
            waits_for("No site with covid is present: north")
            disk.rlimit(psutil.RLIMIT_FSIZE, unlimited)
            moves_on()

            os.kill(superlink.pid, signal.SIGKILL)
            waits_for("lost its connection")
            moves_on()

            frozen = superlink.child
            frozen.process.send_signal(signal.SIGSTOP)
            waits_for("lost its connection")
            moves_on()
            assert not frozen.alive

            run.send_signal(signal.SIGSTOP)
            time.sleep(OUTAGE_S)
            run.send_signal(signal.SIGCONT)
            moves_on()

            run.kill()
            run.wait()
            assert (
                json.loads(run_crossmix("coordinator", "status", "--json", *home).stdout)["state"] == "failed"
            )
            run = start_training()
            moves_on()

            psutil.Process(run.pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, unlimited[1]))
            assert "Error: " in run.communicate()[1]
            assert run.returncode == 1
            run = start_training()
            moves_on()

        time.sleep(OUTAGE_S)
        with run_services(net.coordinator, gateway=False):
            moves_on()
            assert "Stopped after round" in run_crossmix("coordinator", "stop", *home).stdout
            assert run.wait() == 3
            assert not directory.model.exists()
            run = start_training()
            errors = run.communicate()[1]
            assert run.returncode == 0, errors

    record = directory.read_status()
    assert (record.state, [(span.first, span.last) for span in record.attendance]) == (
        "finished",
        [(1, ROUNDS)],
    )
    simulate(tiny_sites, tmp_path / "simulated", study)
    weights = load_file(directory.model / "weights.safetensors")
    torch.testing.assert_close(
        weights, load_file(tmp_path / "simulated/model/weights.safetensors"), atol=1e-4, rtol=0
    )
    for site in net.homes.values():
        assert len(list(iter_verified_entries(site.path))) > ROUNDS
        torch.testing.assert_close(
            load_file(site.path / "runs" / record.run / "model/weights.safetensors"), weights
        )
