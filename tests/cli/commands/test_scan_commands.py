import json

import cv2
import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner

from crossmix.main import cli
from crossmix_client.data.volume import Volume
from crossmix_client.privacy.erasure import erase_patient
from crossmix_client.state.directory import SiteStateDirectory
from support.ct_exports import error_hu, make_series, save_nifti, save_series


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)))


def run_check(directory, *more):
    return run(
        "site", "check", "--data", directory / "data", "--home", directory / "home", "--no-lung-mask", *more
    )


@pytest.mark.parametrize("tilt", [0, 0.3])
def test_convert_writes_true_hu_at_true_places(tmp_path, tilt):
    save_series(make_series(orientation=(-1, 0, 0, 0, -1, 0), travel=(0, tilt, -1)), tmp_path)
    for _ in range(2):  # the first result, beside the series, is not a second scan
        assert run("convert", tmp_path, tmp_path / "ct.nii.gz").exit_code == 0
    image = nib.load(tmp_path / "ct.nii.gz")
    assert image.shape == (18, 12, 8)
    assert error_hu(Volume(np.asarray(image.dataobj).T, image.affine)) < 0.51


def test_convert_refuses_two_patients_and_a_gap(tmp_path):
    save_series(make_series(PatientID="A") + make_series(PatientID="B"), tmp_path / "two")
    save_series(make_series([0, 2, 4, 20]), tmp_path / "holed")
    assert "2 patients" in str(run("convert", tmp_path / "two", tmp_path / "ct.nii").exception)
    assert "holed is refused. It has a gap" in str(
        run("convert", tmp_path / "holed", tmp_path / "ct.nii").exception
    )
    assert not (tmp_path / "ct.nii").exists()


def test_check_lists_everything_at_once(tmp_path):
    scanner = {"Manufacturer": "Acme", "ConvolutionKernel": "B70f", "StudyInstanceUID": "1.9"}
    save_series(make_series(**scanner) + make_series([0, 7, 14], **scanner), tmp_path / "data/covid/a")
    save_series(make_series([0, 2, 4, 20], PatientID="P2"), tmp_path / "data/covid/gap")
    save_nifti(tmp_path / "data/covid/b.nii")
    (tmp_path / "data/covid/\x1b[2J.zip").write_bytes(b"PK")
    report = json.loads(run_check(tmp_path, "--json").stdout)
    assert report["ok"] and report["classes"] == {"covid": {"scans": 2, "patients": 2}}
    assert report["refused_by_reason"] == {"gap": 1, "unreadable": 1}
    assert (report["scanners"], report["kernels"]) == ({"Acme": 1, "unknown": 1}, {"B70f": 1, "unknown": 1})
    assert "further apart" in report["used"][0]["choice"]
    assert cv2.imread(report["contact_sheet"]).std() > 10
    text = run_check(tmp_path).stdout
    assert "covid/gap: It has a gap" in text and "\\x1b[2J.zip: It is a damaged ZIP archive" in text


def test_check_leaves_forgotten_patients_out(tmp_path):
    save_series(make_series(PatientID="gone"), tmp_path / "data/covid/a")
    save_nifti(tmp_path / "data/covid/b.nii")
    erase_patient(SiteStateDirectory.create_or_open(tmp_path / "home", "north"), "gone")
    report = json.loads(run_check(tmp_path, "--json").stdout)
    assert (report["scans"], report["forgotten"]) == (1, 1)


def test_check_fails_with_a_report_when_nothing_can_be_used(tmp_path):
    save_nifti(tmp_path / "data/a.nii")
    (tmp_path / "data/labels.csv").write_text("a,covid")
    result = run_check(tmp_path, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and "no header row" in report["errors"][0] and report["device"]


def test_check_prints_a_few_problems_of_each_kind_and_all_in_json(tmp_path):
    for number in range(20):
        save_nifti(tmp_path / f"data/{number}.nii", number)
    (tmp_path / "data/z.dcm").touch()
    rows = "".join(f"missing{number},a\n" for number in range(30))
    (tmp_path / "data/labels.csv").write_text(f"scan,label\n0,a\n{rows}0,a")
    text, report = run_check(tmp_path).stdout, json.loads(run_check(tmp_path, "--json").stdout)
    assert (text.count("No row of"), text.count("no scan matches")) == (5, 5)
    assert all(part in text for part in ("14 more", "25 more", "z.dcm: It is empty", "repeats row 2"))
    assert (len(report["refused"]), len(report["warnings"])) == (20, 31)
