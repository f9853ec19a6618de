"""The same app under `flwr run`, on Flower's own SuperLink and SuperNodes."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import tomli_w
import torch
from flwr.app import Context, RecordDict
from safetensors.torch import load_file

from crossmix_client.privacy.policy import edit_policy
from crossmix_client.runtime.supernode_app import SuperNodeHandler
from crossmix_common.config.study import StudyConfig
from crossmix_common.protocol.messages import decode
from crossmix_common.protocol.messages.setup import IdentityRequest, IdentityResponse, Rejection
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_server.state.run_store import RunStore
from crossmix_server.transport.child_process import ChildProcess
from support.local import LocalFederation
from support.tiny import SETTINGS, write_sites

APP = Path(__file__).parents[2] / "examples" / "flower-app"
SITES = {"north": "covid", "south": "normal"}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_site_must_opt_in(tmp_path, tiny_sites):
    home = LocalFederation(tmp_path, tiny_sites).homes["north"].path
    context = Context(1, 2, {"crossmix-home": str(home), "crossmix-data": str(tiny_sites)}, RecordDict(), {})
    hello = IdentityRequest(nonce=bytes(32)).encode()
    assert decode(SuperNodeHandler(context).handle_request(hello, context), Rejection).code == "policy"
    edit_policy(home, stock_supernode=True)
    assert decode(SuperNodeHandler(context).handle_request(hello, context), IdentityResponse).site == "north"


def test_flwr_run_trains_the_same_model(tmp_path, monkeypatch):
    local = LocalFederation(
        tmp_path, write_sites(tmp_path / "sites", SITES), stock_supernode=True, min_sites=2
    )
    config, directory, port = tmp_path / "study.toml", RunStore(tmp_path / "stock"), find_free_port()
    config.write_text(
        tomli_w.dumps(SETTINGS | {"sites": list(SITES), "training": SETTINGS["training"] | {"rounds": 1}})
    )
    local.run_study(StudyConfig.from_preset(config))

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FLWR_HOME", str(flower_home := tmp_path / "flwr"))
    flower_home.mkdir()
    (flower_home / "config.toml").write_text(
        f'[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    deadline = time.monotonic() + 360
    with ExitStack() as stack:

        def start(*command):
            stack.callback(ChildProcess([str(word) for word in command]).kill_group)

        def wait_until(condition):
            while not condition():
                assert time.monotonic() < deadline
                time.sleep(0.3)

        start("flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", port)
        wait_until(lambda: is_listening(port))
        for name, home in local.homes.items():
            node = f"crossmix-home='{home.path}' crossmix-data='{local.data / name}'"
            address = ("--superlink", f"127.0.0.1:{port}", "--host", "127.0.0.1", "--port", find_free_port())
            start(
                "env",
                f"FLWR_HOME={tmp_path / name}",
                "flower-supernode",
                "--insecure",
                *address,
                "--node-config",
                node,
            )
        subprocess.run(
            ["flwr", "run", APP, "test", "--run-config", f"study='{config}' out='{directory.path}'"],
            check=True,
        )
        wait_until(
            lambda: (
                (directory.path / "status.json").exists()
                and directory.read_status().state in ("finished", "failed")
            )
        )

    assert directory.read_status().state == "finished"
    torch.testing.assert_close(
        *(load_file(tmp_path / run / "model/weights.safetensors") for run in ("stock", "run"))
    )
