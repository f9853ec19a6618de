"""The DICOMweb client, through a relay in front of Orthanc that injects faults."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import tenacity

from crossmix_client.data.pacs import dicomweb
from crossmix_lab.simulation.loopback import find_free_port
from support.pacs import CREDENTIALS, count_slices, run_fetch

TABLE = "accession\n001"


@pytest.fixture
def relay(orthanc):
    """Also an HTTP proxy. Each item of `faults` affects one retrieval: a status code, or "truncate"."""

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            path = httpx.URL(self.path).raw_path.decode()
            response = orthanc.client.get(path, headers={"Accept": self.headers["Accept"]})
            fault = next(server.faults, None) if "/instances/" in path else None
            content = server.rewrite(path, response.content)
            self.send_response(fault if isinstance(fault, int) else response.status_code)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.send_header("Content-Length", len(content))
            self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            self.wfile.write(content[:300] if fault == "truncate" else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.root = f"http://127.0.0.1:{server.server_port}"
        server.url, server.faults, server.retry_after = f"{server.root}/dicom-web", iter([]), ""
        server.rewrite = lambda _path, content: content
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def delays_s(monkeypatch):
    """The delays between attempts, which are recorded in place of sleeping."""
    recorded, retrying = [], tenacity.Retrying
    monkeypatch.setattr(tenacity, "Retrying", lambda **options: retrying(recorded.append, **options))
    return recorded


def test_a_wrong_password_names_the_variable(orthanc, tmp_path):
    environment = CREDENTIALS | {"CROSSMIX_PACS_PASSWORD": "wrong"}
    result = run_fetch(orthanc.urls["dicomweb"], tmp_path, TABLE, env=environment)
    assert "CROSSMIX_PACS_PASSWORD" in str(result.exception)


def test_transient_faults_are_retried_and_searches_are_paged(relay, tmp_path, delays_s, monkeypatch):
    monkeypatch.setattr(dicomweb, "PAGE_SIZE", 1)
    relay.faults = iter([503, None, "truncate"])
    assert run_fetch(relay.url, tmp_path, TABLE).exit_code == 0
    assert count_slices(tmp_path) == {"P1": 8} and len(delays_s) == 2


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_sets_the_delay(relay, tmp_path, delays_s, as_date):
    relay.faults = iter([429])
    relay.retry_after = formatdate(time.time() + 500, usegmt=True) if as_date else "500"
    assert run_fetch(relay.url, tmp_path, TABLE).exit_code == 0
    assert delays_s == [pytest.approx(500, abs=100)]


def test_a_long_retry_after_ends_the_command(relay, tmp_path):
    relay.faults, relay.retry_after = iter([503]), "86400"
    assert "Retry-After=86,400 s" in str(run_fetch(relay.url, tmp_path, TABLE).exception)


@pytest.mark.usefixtures("delays_s")
def test_only_an_explicit_proxy_is_used(relay, tmp_path):
    closed_url = f"http://127.0.0.1:{find_free_port()}/dicom-web"
    result = run_fetch(closed_url, tmp_path, TABLE, env={"HTTP_PROXY": relay.root, "NO_PROXY": ""})
    assert "cannot be reached" in str(result.exception)
    assert run_fetch(closed_url, tmp_path, TABLE, "--proxy", relay.root).exit_code == 0
    assert count_slices(tmp_path) == {"P1": 8}


def test_a_partial_study_is_hidden_then_resumed(relay, tmp_path):
    relay.faults = iter([None] * 5 + [403] * 3)
    assert run_fetch(relay.url, tmp_path, TABLE).exit_code == 1
    assert count_slices(tmp_path) == {}
    relay.faults = iter([])
    existing_count = len(list(tmp_path.rglob("*.dcm")))
    assert f"{existing_count} were there already" in run_fetch(relay.url, tmp_path, TABLE).stdout
    assert existing_count >= 4 and count_slices(tmp_path) == {"P1": 8}


def test_a_series_that_cannot_be_listed_completely_fails(relay, tmp_path):
    relay.rewrite = lambda path, content: b"[]" if path.endswith("/metadata") else content
    result = run_fetch(relay.url, tmp_path, TABLE)
    assert result.exit_code == 1 and "of the 8 instances" in result.stderr
    assert count_slices(tmp_path) == {}


def test_a_truncated_search_is_completed_without_an_instance_count(relay, tmp_path):
    def remove_instance_count(path, content):
        if "/series?" not in path:
            return content
        return json.dumps([series | {"00201209": {}} for series in json.loads(content)]).encode()

    relay.rewrite = remove_instance_count
    assert run_fetch(relay.url, tmp_path, TABLE).exit_code == 0
    assert count_slices(tmp_path) == {"P1": 8}
