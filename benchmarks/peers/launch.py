"""Runs one peer as processes on loopback. `rounds.py` calls this in the peers' venv, in a scratch directory.

The job's `output_path` receives the usage after each round. The caller ends the processes.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

FLOWER_PROJECT = """
project = { name = "rounds", version = "1.0.0" }
[tool.flwr.app]
publisher = "crossmix"
components = { serverapp = "flower_app:server", clientapp = "flower_app:client" }
config = { job = "" }
"""


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(port: int) -> None:
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)


def run_flower(job: dict) -> None:
    """Without TLS, authentication or a database, which is its fastest."""
    port, app, home = job["port"], Path("rounds"), Path(".flwr")
    app.mkdir()
    home.mkdir()
    shutil.copy(Path(__file__).with_name("flower_app.py"), app)
    (app / "pyproject.toml").write_text(FLOWER_PROJECT)
    (home / "config.toml").write_text(f'[superlink.bench]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    subprocess.Popen(["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(port)])
    wait_for_port(port)
    for site in range(job["site_count"]):
        node = [
            "flower-supernode",
            "--insecure",
            "--superlink",
            f"127.0.0.1:{port}",
            "--port",
            str(find_free_port()),
        ]
        subprocess.Popen(node, env=os.environ | {"FLWR_HOME": str(Path(f"site{site}").absolute())})
    Path("job.toml").write_text(f"job = {json.dumps(json.dumps(job))}")
    subprocess.run(["flwr", "run", app, "bench", "--run-config", "job.toml"], check=True)


def run_flare(job: dict) -> None:
    from flare_app import CollabServer, CollabSite, TimedFedAvg, Trainer
    from nvflare.collab import CollabRecipe
    from nvflare.fuel.flare_api.flare_api import new_secure_session
    from nvflare.job_config.api import FedJob

    port, sites, admin = job["port"], [f"site-{n}" for n in range(job["site_count"])], "admin@example.org"
    participants = [
        {"name": "localhost", "type": "server", "fed_learn_port": port},
        {"name": admin, "type": "admin", "role": "project_admin"},
        *(
            {"name": site, "type": "client", "connect_to": {"host": "localhost", "port": site_port}}
            for site, site_port in zip(sites, job["site_ports"], strict=True)
        ),
    ]
    builders = (
        "workspace.WorkspaceBuilder static_file.StaticFileBuilder cert.CertBuilder signature.SignatureBuilder"
    )
    project = {
        "api_version": 3,
        "name": "rounds",
        "description": "",
        "participants": [participant | {"org": "bench"} for participant in participants],
        "builders": [{"path": f"nvflare.lighter.impl.{builder}"} for builder in builders.split()],
    }
    Path("project.yml").write_text(json.dumps(project))
    subprocess.run(["nvflare", "provision", "-p", "project.yml", "-w", "kits"], check=True)
    kits = Path("kits/rounds/prod_00").absolute()
    resources = kits / "localhost/local/resources.json.default"
    resources.write_text(resources.read_text().replace("/tmp/nvflare", str(kits)))

    def start_process(role: str, kit: str) -> None:
        module = f"nvflare.private.fed.app.{role}.{role}_train"
        settings = ["secure_train=true", f"uid={kit}", "org=bench", "config_folder=config"]
        command = [
            sys.executable,
            "-m",
            module,
            "-m",
            kits / kit,
            "-s",
            f"fed_{role}.json",
            "--set",
            *settings,
        ]
        subprocess.Popen(command, env=os.environ | {"FL_LOG_LEVEL": "WARNING"})

    start_process("server", "localhost")
    wait_for_port(port)
    for site in sites:
        start_process("client", site)
    if job["peer"] == "flare_collab":
        CollabRecipe(
            "rounds", CollabServer(job), CollabSite(), sync_task_timeout=300, min_clients=len(sites)
        ).export("jobs")
    else:
        fed_job = FedJob("rounds", min_clients=len(sites))
        fed_job.to_server(TimedFedAvg(job))
        fed_job.to_server({"server": {"task_request_interval": job["poll_s"]}})
        fed_job.to_clients(Trainer(), tasks=["train"])
        fed_job.to_clients({"default_task_fetch_interval": job["poll_s"]})
        fed_job.export_job("jobs")
    session = new_secure_session(admin, str(kits / admin), timeout=60)
    while len(session.get_system_info().client_info) < len(sites):
        time.sleep(0.5)
    session.submit_job(str(Path("jobs/rounds").absolute()))
    session.close()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    (run_flower if job["peer"] == "flower" else run_flare)(job)
    signal.pause()
