import importlib.util
import json
import logging
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from flwr.app import Context, RecordDict

from crossmix.logging.json_format import TRUSTED_LOGGERS, JsonFormatter
from crossmix_client.privacy.policy import add_approval
from crossmix_client.runtime.handler import SiteHandler
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.training.data_parallel import DataParallelGroup
from crossmix_common.core import keys
from crossmix_common.core.device import Device
from crossmix_common.protocol.messages.setup import RegisterRequest
from support.tiny import run_crossmix, tiny_study

PATIENT = "Doe-Jane"
JSON = os.environ | {"CROSSMIX_LOG_FORMAT": "json"}


@pytest.fixture
def invited(tmp_path, caplog, monkeypatch):
    """Invites a site whose only scan is broken, and returns the last line of its log in both formats."""
    (tmp_path / "scans/covid").mkdir(parents=True)
    (tmp_path / f"scans/covid/{PATIENT}.nii").write_bytes(b"not a scan")
    home, study = SiteStateDirectory.create_or_open(tmp_path / "home", "north"), tiny_study()
    participants = {"north": keys.encode_public_key(home.identity)}
    monkeypatch.setattr(caplog.handler, "formatter", JsonFormatter())  # the handler outlives the test

    def send_register_request(*, approved):
        if approved:
            add_approval(
                home.path,
                study.compute_fingerprint(participants),
                map(keys.compute_fingerprint, participants.values()),
            )
        with caplog.at_level(logging.INFO):
            request = RegisterRequest(run="0" * 16, study=study, participants=participants).encode()
            SiteHandler(home, tmp_path / "scans").handle_request(request, Context(0, 0, {}, RecordDict(), {}))
        assert PATIENT not in caplog.text
        return caplog.records[-1].getMessage(), json.loads(caplog.text.splitlines()[-1])

    return send_register_request


def test_a_fixed_rejection_keeps_its_text(invited):
    text, line = invited(approved=False)
    assert line["message"] == text and "site approve" in text


def test_a_scan_rejection_does_not_name_the_scan(invited):
    text, line = invited(approved=True)
    assert PATIENT in text and "crossmix site check" in line["message"]


def test_an_error_gives_its_type_and_stack_without_its_text(invited, monkeypatch):
    monkeypatch.setattr(SiteHandler, "join_run", lambda *_: os.stat(PATIENT))  # noqa: PTH116
    text, line = invited(approved=True)
    assert PATIENT in text
    assert line["error"] == "FileNotFoundError (No such file or directory)"
    assert line["stack"][-1].startswith("logging/test_json_format.py:")


def test_libraries_warnings_and_crashes_are_withheld():
    script = f"""
import logging, pathlib, threading, warnings
from crossmix.logging.setup import configure_logging
configure_logging()
import flwr.common.logger, nibabel, pydicom
for name in ("flwr", "nibabel.global", "pydicom", "crossmix_client.data.io.nifti"):
    logging.getLogger(name).warning("{PATIENT}")
logging.getLogger("crossmix_client.runtime.handler").warning("At %s", pathlib.Path("{PATIENT}"))
logging.getLogger("crossmix_client.runtime.handler").warning("Mistaken: %d", "{PATIENT}")
warnings.warn("{PATIENT}")
thread = threading.Thread(target=int, args=["{PATIENT}"])
thread.start()
thread.join()
raise KeyError("{PATIENT}")
"""
    result = subprocess.run([sys.executable, "-c", script], env=JSON, capture_output=True, text=True)
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert PATIENT not in result.stdout + result.stderr
    assert [line.get("error") for line in lines] == [None] * 6 + ["ValueError", "KeyError"]


def test_a_site_that_cannot_start_says_why_in_json(tmp_path):
    result = run_crossmix("site", "run", "--home", tmp_path / "home", "--data", tmp_path, env=JSON)
    assert result.returncode == 1 and "crossmix site join" in json.loads(result.stderr)["message"]


def test_the_coordinator_keeps_the_text_of_its_errors():
    fields = {"name": "crossmix_server.transport.supervisor", "msg": "%s", "args": (OSError("disk is full"),)}
    line = JsonFormatter().format(logging.makeLogRecord(fields | {"levelname": "ERROR"}))
    assert json.loads(line)["message"] == "disk is full"


@pytest.mark.parametrize("module", TRUSTED_LOGGERS)
def test_every_trusted_logger_is_an_existing_module(module):
    assert importlib.util.find_spec(module)


def test_the_fallback_to_one_device_is_logged_without_the_exception_text(caplog, monkeypatch):
    def raise_nccl_error(_group):
        raise RuntimeError(PATIENT)

    monkeypatch.setattr(DataParallelGroup, "_start_workers", raise_nccl_error)
    monkeypatch.setattr(caplog.handler, "formatter", JsonFormatter())  # the handler outlives the test
    with DataParallelGroup(Device.select_device("cpu"), 2) as group:
        group.compute_update(Mock(), tiny_study(), None, None, [], 0.1)
    line = json.loads(caplog.text)
    assert "one device" in line["message"] and line["error"] == "RuntimeError"
    assert PATIENT not in caplog.text
