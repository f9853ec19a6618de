"""Real Prometheus, Compose and Helm for the tests. A test that needs a missing program is skipped."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from crossmix_lab.simulation.loopback import find_free_port

DEPLOY = Path(__file__).parents[2] / "deploy"
MONITORING = DEPLOY / "monitoring"
CROSSMIX = [sys.executable, "-m", "crossmix"]

http = httpx.Client(trust_env=False, timeout=20)


def find_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(name, *arguments, **options):
    command = [find_program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def read_output(name, *arguments, **options):
    result = run(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        time.sleep(0.1)
    raise TimeoutError


@contextmanager
def start_process(*command, **options):
    process = subprocess.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def fetch_page(port):
    return http.get(f"http://127.0.0.1:{port}/metrics").raise_for_status().text


def scrape_metrics(port):
    """Values by name and then label values, in the order of the labels' names."""
    return {
        (
            sample.name.removeprefix("crossmix_"),
            *(value for _, value in sorted(sample.labels.items())),
        ): sample.value
        for family in text_string_to_metric_families(fetch_page(port))
        for sample in family.samples
    }


@contextmanager
def start_prometheus(directory, target_port):
    """With the shipped config and rules, sped up. Yields a function for range queries since its start."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{target_port}"]
    del config["alerting"]
    directory.mkdir()
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address, started_at = f"127.0.0.1:{find_free_port()}", time.time()

    def run_query(expression):
        span = {"query": expression, "start": started_at, "end": time.time(), "step": 0.5}
        response = http.get(f"http://{address}/api/v1/query_range", params=span).json()
        assert response["status"] == "success", (expression, response)
        return response["data"]["result"]

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with start_process(find_program("prometheus"), *options, "--log.level=error", cwd=directory):
        wait_until(lambda: http.get(f"http://{address}/-/ready").is_success)
        yield run_query


def iter_panel_queries(dashboard, site="", run_id=".*"):
    """Each panel's title with an expression, as Grafana would send it."""
    for panel in json.loads((MONITORING / "dashboards" / dashboard).read_text())["panels"]:
        for target in panel.get("targets", ()):
            expression = target["expr"].replace("${site:doublequote}", json.dumps(site))
            expression = expression.replace("$__rate_interval", "5s").replace("$__range", "1h")
            yield panel["title"], expression.replace("$run", run_id)
