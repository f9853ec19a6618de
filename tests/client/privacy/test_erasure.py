import shutil
import tarfile

import pytest
from click.testing import CliRunner

from crossmix.main import cli
from crossmix_client.data.dataset import open_dataset
from crossmix_client.privacy.audit_log import LOG_FILE, iter_verified_entries
from crossmix_client.privacy.erasure import ErasureList, erase_patient, load_erasures, open_without_erased
from crossmix_client.privacy.policy import RequestRejectedError
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.core.errors import CrossmixError
from support.tiny import tiny_study, write_scans


@pytest.fixture
def data(tmp_path):
    return write_scans(tmp_path / "data", "covid", 4)


@pytest.fixture
def home(tmp_path):
    return SiteStateDirectory.create_or_open(tmp_path / "home", "north")


def list_scans(home, data, shape=(8, 12, 16)):
    preparation = tiny_study(preparation={"shape": shape}).preparation
    dataset, _ = open_without_erased(
        home, lambda erased: open_dataset(data, home.cache, preparation, forgotten=erased)
    )
    return [record.name.removeprefix("covid/").removesuffix(".nii") for record in dataset.records]


def run_site_command(home, *arguments):
    return CliRunner().invoke(cli, ["site", *arguments, "--home", str(home.path)], catch_exceptions=False)


@pytest.mark.parametrize("is_cached", [True, False])
def test_an_erasure_follows_a_renamed_file_onto_another_grid(home, data, is_cached):
    if is_cached:
        list_scans(home, data)
    assert erase_patient(home, "covid/scan001.nii") == (1 if is_cached else None)
    assert list_scans(home, data) == ["scan000", "scan002", "scan003"]
    (data / "covid" / "scan001.nii").rename(data / "covid" / "renamed.nii")
    moved = data.rename(data.with_name("moved"))
    assert list_scans(home, moved, (8, 8, 8)) == ["scan000", "scan002", "scan003"]
    assert erase_patient(home, "covid/scan001.nii") == 0


def test_an_erasure_by_one_scan_covers_the_patient_s_other_scans_and_names(home, data):
    rows = [
        f"covid/scan00{index}.nii,{patient},covid" for index, patient in enumerate(["P1", "P1", "P2", "P3"])
    ]
    (data / "labels.csv").write_text("\n".join(["scan,patient,label", *rows]))
    list_scans(home, data)
    assert erase_patient(home, "covid/scan000.nii") == 2
    assert "p1" in load_erasures(home.path).patients
    (data / "labels.csv").unlink()
    (data / "covid" / "scan001.nii").rename(data / "covid" / "renamed.nii")
    assert list_scans(home, data) == ["scan002", "scan003"]
    assert [entry.detail for entry, _ in iter_verified_entries(home.path)] == [{"matched": True, "scans": 2}]
    assert "scan000" not in (home.path / LOG_FILE).read_text()


def test_an_unknown_name_is_an_error_every_time(home, data):
    list_scans(home, data)
    for _ in range(2):
        with pytest.raises(CrossmixError, match="No scan in the cache belongs to 'nobody'"):
            run_site_command(home, "forget", "nobody")


@pytest.mark.parametrize("keeps_home", [True, False])
def test_a_restored_backup_is_refused_until_it_is_confirmed(tmp_path, home, data, keeps_home):
    list_scans(home, data)
    with tarfile.open(tmp_path / "site.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(home.path, "home", filter=lambda item: None if item.name == "home/cache" else item)
    erase_patient(home, "covid/scan001.nii")
    if not keeps_home:
        shutil.rmtree(home.path)
    with tarfile.open(tmp_path / "site.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    assert ("covid/scan001.nii" in ErasureList.load(home.path).patients) == keeps_home
    for _ in range(2):
        with pytest.raises(RequestRejectedError, match="confirm-restore"):
            list_scans(home, data)
        erase_patient(home, "covid/scan001.nii")
    assert "may take part again" in run_site_command(home, "confirm-restore").output
    assert list_scans(home, data) == ["scan000", "scan002", "scan003"]
