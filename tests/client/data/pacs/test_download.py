"""`site fetch` against a real Orthanc that limits its search results, over both protocols."""

import pytest

from crossmix_client.privacy.erasure import erase_patient
from crossmix_client.state.directory import SiteStateDirectory
from support.pacs import count_slices, run_fetch


@pytest.fixture(params=["dicomweb", "dimse"])
def url(request, orthanc):
    return orthanc.urls[request.param]


def test_fetches_complete_series_of_only_the_listed_ct(url, tmp_path):
    result = run_fetch(url, tmp_path, "Accession;Patient ID;Label\n001;;covid\n;P2;covid")
    assert result.exit_code == 0, (result.exception, result.stderr)
    assert count_slices(tmp_path) == {"P1": 8, "P2": 3}
    assert len(list(tmp_path.rglob("*.dcm"))) == 11
    next(tmp_path.glob("1.1/1.1.1/*.dcm")).unlink()
    result = run_fetch(url, tmp_path, "study_uid,series_uid\n1.1,\n,1.3.1")
    assert "Fetched 3 files; 7 were there already" in result.stdout


def test_ambiguous_and_truncated_rows_are_refused_and_the_others_fetched(url, tmp_path):
    rows = ["1,", "*,", "shared,", ",P3", ",P4", ",P5", "001,"]
    result = run_fetch(url, tmp_path, "\n".join(["accession,patient", *rows]))
    assert result.exit_code == 1 and len(list(tmp_path.rglob("*.dcm"))) == 8
    causes = [
        "has no AccessionNumber",
        "as a pattern",
        "PatientID differs",
        "IssuerOfPatientID differs",
        "IssuerOfPatientID differs",
        "Raise its limit",
    ]
    for problem, cause in zip(result.stderr.splitlines(), causes, strict=True):
        assert cause in problem


def test_erased_patients_are_skipped(orthanc, tmp_path):
    home = SiteStateDirectory.create_or_open(tmp_path / ".home", "north")
    for patient in ("p1", "pseudonym"):
        erase_patient(home, patient)
    result = run_fetch(orthanc.urls["dicomweb"], tmp_path, "study_uid,patient\n1.1,\n1.2,Pseudonym\n,P22")
    assert result.exit_code == 0 and "Skipped 2 rows" in result.stdout
    assert count_slices(tmp_path) == {"P22": 2}
