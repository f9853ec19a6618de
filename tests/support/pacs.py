"""A real Orthanc on loopback, with a fixed set of studies."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner
from pydicom import uid

from crossmix.main import cli
from crossmix_client.data.discovery import find_scans
from crossmix_client.data.reader import read_volume
from support.ct_exports import error_hu, make_series, save_series
from support.deploy_tools import wait_until

ORTHANC = shutil.which("Orthanc") or shutil.which("/usr/sbin/Orthanc")
PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
UNSHARE = ["unshare", "--map-root-user", "--net"]
CREDENTIALS = {"CROSSMIX_PACS_USER": "it", "CROSSMIX_PACS_PASSWORD": "test"}
MOVE_PORT = 11112
"""Inside Orthanc's network namespace."""


def write_studies(directory):
    first = make_series(
        PatientID="P1", AccessionNumber="001", StudyInstanceUID="1.1", SeriesInstanceUID="1.1.1"
    )
    files = save_series(first, directory, uid.JPEGLosslessSV1)
    for series in (
        make_series([0], Modality="PT", StudyInstanceUID="1.1", AccessionNumber="001"),
        make_series([0, 2, 4], PatientID="P2", AccessionNumber="shared", StudyInstanceUID="1.2"),
        make_series([0, 2], PatientID="P22", AccessionNumber="shared", SeriesInstanceUID="1.3.1"),
        *(make_series([0], PatientID="P3", IssuerOfPatientID=issuer) for issuer in ("north", "south")),
        *(make_series([0], PatientID="P4", IssuerOfPatientID=issuer) for issuer in ("north", "")),
        *(make_series([0], PatientID="P5", StudyInstanceUID="1.5") for _ in range(6)),
    ):
        files += save_series(series, directory)
    return files


@contextmanager
def start_orthanc(directory):
    """Its searches stop early: at about 4 of P1's 8 instances, and at about 4 of P5's 6 series."""
    if not (ORTHANC and PLUGIN.exists()):
        pytest.skip("needs orthanc and orthanc-dicomweb")
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs a network namespace to keep Orthanc on loopback")
    config = {
        "StorageDirectory": str(directory),
        "IndexDirectory": str(directory),
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {"it": "test"},
        "Plugins": [str(PLUGIN)],
        "LimitFindInstances": 3,
        "LimitFindResults": 3,
        "DicomAet": "ARCHIVE",
        "DicomCheckCalledAet": True,
        "DicomModalities": {"crossmix": ["CROSSMIX", "127.0.0.1", MOVE_PORT]},
    }
    (directory / "orthanc.json").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as dicom:
        http_port, dicom_port = http.getsockname()[1], dicom.getsockname()[1]
        descriptors = [http.fileno(), dicom.fileno()]
        bridge = [sys.executable, Path(__file__).with_name("orthanc_bridge.py"), *map(str, descriptors)]
        command = [*UNSHARE, *bridge, ORTHANC, directory / "orthanc.json"]
        server = subprocess.Popen(command, pass_fds=descriptors, start_new_session=True)
    try:
        root = f"http://127.0.0.1:{http_port}"
        with httpx.Client(base_url=root, auth=("it", "test"), trust_env=False) as client:
            wait_until(lambda: client.get("system"))
            for file in write_studies(directory / "input"):
                client.post("instances", content=file.read_bytes()).raise_for_status()
            urls = {"dicomweb": f"{root}/dicom-web", "dimse": f"dicom://ARCHIVE@127.0.0.1:{dicom_port}"}
            yield SimpleNamespace(client=client, urls=urls, pid=server.pid)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def run_fetch(url, output_directory, table, *options, env=CREDENTIALS):
    (output_directory / "labels.csv").write_text(table)
    arguments = ["site", "fetch", url, "--out", output_directory, "--home", output_directory / ".home"]
    return CliRunner().invoke(cli, list(map(str, [*arguments, *options])), env=env)


def count_slices(output_directory):
    volumes = {scan.patient: read_volume(scan) for scan in find_scans(output_directory).scans}
    assert all(error_hu(volume) < 0.51 for volume in volumes.values())
    return {patient: len(volume.hu) for patient, volume in volumes.items()}
