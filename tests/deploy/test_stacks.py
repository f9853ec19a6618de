"""The Compose files and the Helm chart, as their own tools read them."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from crossmix.main import STOPPED_STATUS, cli
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_server.state.directory import CoordinatorStateDirectory
from support.deploy_tools import DEPLOY, MONITORING, read_output, run

SETTINGS = {
    "hospital": "SCANS=/srv/ct\nCOMPOSE_FILE=compose.yaml:gpu.yaml:dashboard.yaml\n",
    "coordinator": "COORDINATOR_HOST=fl.example.org\nCOMPOSE_PROFILES=train\n",
    "trial": "",
}
CHART = DEPLOY / "helm/crossmix"
VALUES = {
    "site": "site.invitation=text,site.fingerprint=1234,site.scansClaim=ct,site.scansGroup=1234567,"
    "site.gpuCount=2",
    "coordinator": "coordinator.host=fl.example.org,coordinator.study=text",
}


def run_compose(tmp_path, stack, settings):
    """With the example's .env, filled in."""
    directory = shutil.copytree(DEPLOY, tmp_path / "deploy", dirs_exist_ok=True) / stack
    example = directory / "example.env"
    (directory / ".env").write_text((example.read_text() if example.exists() else "") + settings)
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    return run("docker-compose", "config", "--format=json", cwd=directory, env=environment)


def assert_known_command(command):
    """The command line has this command, with these options."""
    assert command[0] == "crossmix"
    found, words = cli, list(command[1:])
    while hasattr(found, "commands"):
        found = found.commands[words.pop(0)]
    known = {option for parameter in found.params for option in parameter.opts}
    assert {word.split("=")[0] for word in words if word.startswith("--")} <= known


@pytest.mark.parametrize("stack", SETTINGS)
def test_every_service_is_locked_down(tmp_path, stack):
    result = run_compose(tmp_path, stack, SETTINGS[stack] + "GRAFANA_PASSWORD='a$b#c'\n")
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    assert services["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD"] == "a$$b#c"
    for name, service in services.items():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert name == "coordinator" or all(
            port["host_ip"] == "127.0.0.1" for port in service.get("ports", ())
        )
        for mount in service["volumes"]:
            if mount["type"] == "bind":
                assert mount["read_only"] and (mount["target"] == "/scans" or Path(mount["source"]).exists())
        if "crossmix" in service["image"] and service["command"]:
            assert_known_command(service["command"])
    networks = [service.get("networks", {}).get("default") or {} for service in services.values()]
    assert sum("metrics" in network.get("aliases", ()) for network in networks) == 1


@pytest.mark.parametrize("stack", SETTINGS)
def test_there_is_no_default_password(tmp_path, stack):
    result = run_compose(tmp_path, stack, SETTINGS[stack])
    assert result.returncode != 0 and "Set GRAFANA_PASSWORD" in result.stderr


def test_a_hospital_needs_only_its_scans_and_opens_no_port(tmp_path):
    assert "Set SCANS" in run_compose(tmp_path, "hospital", "").stderr
    (site,) = json.loads(run_compose(tmp_path, "hospital", "SCANS=/srv/ct\n").stdout)["services"].values()
    assert site["build"]["target"] == "site-cuda" and "ports" not in site
    assert int(site["shm_size"]) >= 1 << 30


def test_a_failed_run_restarts_and_a_stopped_run_does_not(tmp_path):
    result = run_compose(tmp_path, "coordinator", SETTINGS["coordinator"] + "GRAFANA_PASSWORD=test\n")
    train = json.loads(result.stdout)["services"]["train"]
    assert train["restart"].startswith("on-failure")
    for exit_code, expected in [(0, 0), (STOPPED_STATUS, 0), (1, 1)]:
        assert run(*train["entrypoint"], "sh", "-c", f"exit {exit_code}").returncode == expected


def test_every_image_runs_known_commands_without_root():
    stages = re.split(r"^FROM .* AS (\S+)$", (DEPLOY / "images/Dockerfile").read_text(), flags=re.M)
    images = {name: text for name, text in zip(stages[1::2], stages[2::2], strict=True) if "\nCMD" in text}
    assert all("\nUSER 10001:10001\n" in text for text in images.values())
    assert "CROSSMIX_ROLE=" not in images.pop("full")
    assert images.keys() == {"site-cpu", "site-cuda", "coordinator"}
    for name, text in images.items():
        assert f"CROSSMIX_ROLE={name.split('-')[0]} pip install" in text
        health, main = map(json.loads, re.findall(r"CMD (\[.*\])", text))
        assert_known_command(health)
        assert_known_command(main)


@pytest.mark.parametrize("role", VALUES)
def test_the_chart_makes_locked_down_pods(role):
    values = f"--set=role={role},image=crossmix,monitoring.enabled=true,{VALUES[role]}"
    read_output("helm", "lint", "--strict", CHART, values)
    objects = [
        each for each in yaml.safe_load_all(read_output("helm", "template", "fl", CHART, values)) if each
    ]
    pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] in ("Deployment", "Job")]
    assert len(pods) == {"site": 1, "coordinator": 2}[role]
    for pod in pods:
        assert pod["securityContext"]["runAsNonRoot"] and not pod["automountServiceAccountToken"]
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
            assert {mount["name"] for mount in container["volumeMounts"]} == {
                v["name"] for v in pod["volumes"]
            }
            probes = [value["exec"]["command"] for key, value in container.items() if key.endswith("Probe")]
            for command in filter(None, [container.get("args"), *probes]):
                assert_known_command(command)
    if role == "site":
        assert pods[0]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 2}
        assert {"name": "shm", "mountPath": "/dev/shm"} in pods[0]["containers"][0]["volumeMounts"]
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in pods[0]["volumes"]
        assert pods[0]["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "ct", "readOnly": True}
    manifests = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert manifests["PrometheusRule", "fl"]["spec"] == yaml.safe_load(
        (MONITORING / "alerts.yml").read_text()
    )
    dashboard = manifests["ConfigMap", "fl-dashboards"]["data"][f"crossmix-{role}.json"]
    assert dashboard == (MONITORING / f"dashboards/{role}.json").read_text()


def test_the_chart_names_a_missing_value():
    assert "Set image" in run("helm", "template", CHART, f"--set={VALUES['site']}").stderr


def test_enrolment_through_pipes(tmp_path):
    coordinator = CoordinatorStateDirectory.create_or_update(
        tmp_path / "coordinator", "127.0.0.1", find_free_port()
    )
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CROSSMIX_COORDINATOR_HOME": str(coordinator.path),
        "CROSSMIX_SITE_HOME": str(tmp_path / "site"),
    }

    def run_enrol(*arguments, stdin=""):
        return run("sh", DEPLOY / "images/enrol", *arguments, input=stdin, env=environment)

    invitation = run_enrol("invite", "north").stdout
    wrong = run_enrol("join", "--fingerprint", "0000", stdin=invitation)
    assert (wrong.returncode, wrong.stdout) == (1, "") and not SiteStateDirectory(tmp_path / "site").joined
    joined = run_enrol(
        "join", "--fingerprint", coordinator.create_invitation("north").fingerprint, stdin=invitation
    )
    run_enrol("admit", "--fingerprint", re.search(r"route: (\S+)", joined.stderr)[1], stdin=joined.stdout)
    assert list(coordinator.read_admitted_keys()) == ["north"]
