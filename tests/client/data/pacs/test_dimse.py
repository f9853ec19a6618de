import subprocess
from contextlib import closing

import pytest
from pydicom import dcmread, uid
from pynetdicom import AE

from crossmix_client.data.pacs.dimse import DATASET_MISMATCH, DimseClient
from crossmix_lab.simulation.loopback import find_free_port
from support.ct_exports import make_series, save_series
from support.deploy_tools import CROSSMIX, find_program
from support.pacs import MOVE_PORT, count_slices, run_fetch

TABLE = "accession\n001"


def test_c_move_receives_the_series_as_stored(orthanc, tmp_path):
    (tmp_path / "labels.csv").write_text(TABLE)
    # Orthanc connects back to the client, so the client joins its network namespace.
    nsenter = [
        find_program("nsenter"),
        f"--target={orthanc.pid}",
        "--user",
        "--net",
        "--preserve-credentials",
    ]
    options = [f"--out={tmp_path}", f"--home={tmp_path / '.home'}", f"--move-to=127.0.0.1:{MOVE_PORT}"]
    command = [*nsenter, *CROSSMIX, "site", "fetch", "dicom://ARCHIVE@127.0.0.1:4242", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert count_slices(tmp_path) == {"P1": 8}
    assert dcmread(next(tmp_path.rglob("*.dcm"))).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1


def test_a_c_move_that_does_not_arrive_fails(orthanc, tmp_path):
    result = run_fetch(orthanc.urls["dimse"], tmp_path, TABLE, f"--move-to=127.0.0.1:{find_free_port()}")
    assert result.exit_code == 1 and "C-MOVE" in result.stderr
    assert count_slices(tmp_path) == {}


def test_an_unrequested_instance_is_not_stored(tmp_path):
    port, (file,) = find_free_port(), save_series(make_series([0]), tmp_path)
    sender = AE()
    sender.add_requested_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)
    with closing(DimseClient("dicom://A@127.0.0.1:1", ae_title="SITE", move_address=f"127.0.0.1:{port}")):
        association = sender.associate("127.0.0.1", port, ae_title="SITE")
        assert association.send_c_store(file).Status == DATASET_MISMATCH
        association.release()


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("dicom://OTHER@{address}", [], "rejects the association"),
        ("dicom://ARCHIVE@{address}", ["--ae-title=UNKNOWN"], "--ae-title"),
        ("dicom://{address}", [], "AE title has 1 to 16"),
        ("dicom://ARCHIVE@127.0.0.1:port", [], "is not an address"),
        ("dicom://ARCHIVE@127.0.0.1:{closed_port}", [], "cannot be reached"),
        ("dicom://ARCHIVE@{address}", ["--move-to=11112"], "--move-to"),
    ],
)
def test_a_wrong_setting_is_named(orthanc, tmp_path, url, options, message):
    url = url.format(address=orthanc.urls["dimse"].partition("@")[2], closed_port=find_free_port())
    result = run_fetch(url, tmp_path, TABLE, *options)
    assert result.exit_code == 1 and message in f"{result.exception} {result.stderr}"
