import pytest

from crossmix_client.data.discovery import find_scans
from crossmix_common.core.rejections import RejectionReason
from support.ct_exports import make_series, save_series

LOBES = ["lung_upper_lobe_left.nii.gz", "lung_lower_lobe_right.nii.gz"]


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"content")


def get_mask_names(path):
    found = find_scans(path)
    assert not found.refused
    return {
        scan.name: [p.name for p in scan.mask_files.paths] if scan.mask_files else [] for scan in found.scans
    }


@pytest.mark.parametrize("mask_name", ["p1_mask.nii.gz", "p1_lungmask.nii", "p1_lung_mask.nii.gz"])
def test_mask_file_is_matched_by_name(tmp_path, mask_name):
    create_files(tmp_path, "p1.nii.gz", "p2.nii.gz", mask_name)
    assert get_mask_names(tmp_path) == {"p1.nii.gz": [mask_name], "p2.nii.gz": []}
    assert get_mask_names(tmp_path / "p1.nii.gz") == {"p1.nii.gz": [mask_name]}


@pytest.mark.parametrize("directory", ["p1/segmentations", "p1/ct_mask", "p1", "p1_mask"])
def test_totalsegmentator_directory_is_one_mask(tmp_path, directory):
    names = [*LOBES, "liver.nii.gz", "rib_left_1.nii.gz"]
    create_files(tmp_path, "p1/ct.nii.gz", "p2/ct.nii.gz", *(f"{directory}/{name}" for name in names))
    assert get_mask_names(tmp_path) == {"p1/ct.nii.gz": LOBES, "p2/ct.nii.gz": []}
    assert get_mask_names(tmp_path / "p1/ct.nii.gz") == {"ct.nii.gz": LOBES}


@pytest.mark.parametrize(
    "mask_path", ["p1/series/mask.nii", "p1/mask.nii", "p1/series_mask.nii", "p1_mask.nii"]
)
def test_dicom_series_takes_a_mask_in_or_beside_its_directories(tmp_path, mask_path):
    save_series(make_series(), tmp_path / "p1/series")
    create_files(tmp_path, mask_path, "p2.nii")
    expected = [mask_path.rpartition("/")[2]]
    assert get_mask_names(tmp_path) == {"p1/series": expected, "p2.nii": []}
    assert get_mask_names(tmp_path / "p1") == {"series": expected}


@pytest.mark.parametrize("mask_name", ["mask.nii.gz", "p3_mask.nii.gz"])
def test_mask_without_a_single_scan_is_reported_and_unused(tmp_path, mask_name):
    create_files(tmp_path, "p1.nii.gz", "p2.nii.gz", mask_name)
    found = find_scans(tmp_path)
    assert [(item.name, item.reason) for item in found.refused] == [(mask_name, RejectionReason.INVALID_MASK)]
    assert [scan.mask_files for scan in found.scans] == [None, None]
    assert get_mask_names(tmp_path / "p1.nii.gz") == {"p1.nii.gz": []}


def test_adding_changing_or_removing_a_mask_changes_the_cache_fingerprint(tmp_path):
    create_files(tmp_path, "p1.nii.gz")
    known, mask_path = {}, tmp_path / "p1_mask.nii.gz"
    fingerprints = [find_scans(tmp_path, known).scans[0].fingerprint]
    for content in (b"first", b"second"):
        mask_path.write_bytes(content)
        fingerprints.append(find_scans(tmp_path, known).scans[0].fingerprint)
    mask_path.unlink()
    assert len(set(fingerprints)) == 3
    assert find_scans(tmp_path, known).scans[0].fingerprint == fingerprints[0]


def test_nrrd_scan_takes_a_nifti_mask(tmp_path):
    create_files(tmp_path, "p1.nrrd", "p1_mask.nii")
    assert get_mask_names(tmp_path) == {"p1.nrrd": ["p1_mask.nii"]}
