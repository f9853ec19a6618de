import shutil

import numpy as np
import pytest
from scipy import ndimage

from crossmix_client.data import duplicates
from crossmix_client.data.cache import find_patient_ids, purge_patient
from crossmix_client.data.dataset import build_dataset
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_lab.synthetic import cohort
from support.chest_phantom import build_chest, save_dicom, save_volume
from support.ct_exports import make_series, save_nifti, save_series

CHEST = build_chest()
COPIES = {
    "plain": (CHEST, (8, 5.5, 5.5)),
    "thinner": (ndimage.zoom(CHEST, (2, 1, 1), order=1, grid_mode=True, mode="nearest"), (4, 5.5, 5.5)),
    "thicker": (np.rint(CHEST.reshape(20, 2, 64, 64).mean(axis=1)), (16, 5.5, 5.5)),
    "finer": (ndimage.zoom(CHEST, (1, 2, 2), order=1, grid_mode=True, mode="nearest"), (8, 2.75, 2.75)),
}


def build_site(directory, shape=(16, 32, 48), **options):
    preparation = PreprocessingConfig(shape=shape, lung_mask=False)
    return build_dataset(directory / "data", directory / "cache", preparation, **options)


def get_patients(dataset):
    return {record.name: record.patient for record in dataset.records}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_joins_its_original_and_other_patients_stay_apart(tmp_path, kind):
    for seed in range(4):
        save_volume(tmp_path / f"data/a/{seed}.nii", build_chest(seed))
    expected = get_patients(build_site(tmp_path))
    assert len(set(expected.values())) == 4
    save_volume(tmp_path / "data/a/0 - Copy.nii", *COPIES[kind])
    assert get_patients(build_site(tmp_path)) == expected | {"a/0 - Copy.nii": "a/0.nii"}


@pytest.mark.parametrize("kind", ["plain", "thicker"])
def test_copies_with_two_labels_are_both_refused(tmp_path, kind):
    save_volume(tmp_path / "data/a/1.nii", CHEST)
    save_volume(tmp_path / "data/b/2.nii", *COPIES[kind])
    dataset = build_site(tmp_path)
    assert not dataset.records and [r.reason for r in dataset.refused] == ["conflicting_labels"] * 2
    assert "b/2.nii" in dataset.refused[0].message


def test_a_second_export_under_a_new_patient_id_is_one_patient_unless_its_values_differ(tmp_path):
    for patient, offset_hu in (("A", 0), ("B", 0), ("C", 3)):
        hu = CHEST[::4] + offset_hu
        save_dicom(tmp_path / f"data/a/{patient}", hu, step_mm=20, PatientID=patient)
    dataset = build_site(tmp_path)
    assert get_patients(dataset) == {"a/A": "A", "a/B": "A", "a/C": "C"}
    assert "a/C closely resembles a/A" in dataset.warnings[-1]


def test_a_copied_dicom_directory_is_the_same_scan(tmp_path):
    save_series(make_series(), tmp_path / "data/a/p1")
    digest = build_site(tmp_path).digest
    shutil.copytree(tmp_path / "data/a/p1", tmp_path / "data/a/p1 - Copy")
    assert build_site(tmp_path).digest == digest


def test_the_content_hash_ignores_the_format_storage_order_and_grid(tmp_path):
    save_volume(tmp_path / "data/a/flipped.nii.gz", CHEST[7::-1], (-8, 5.5, 5.5))
    save_dicom(tmp_path / "data/a/dicom", CHEST[:8])
    changed = CHEST[:8].copy()
    changed[3, 31, 31] += 1
    save_volume(tmp_path / "data/a/one-voxel.nii", changed)
    hashes = [record.content_hash for record in build_site(tmp_path).records]
    assert hashes[0] == hashes[1] != hashes[2]
    assert hashes == [record.content_hash for record in build_site(tmp_path, (8, 8, 8)).records]


def test_the_content_hash_is_pinned(tmp_path):
    save_series(make_series(), tmp_path / "data/a/p1")
    assert (
        build_site(tmp_path).records[0].content_hash
        == "aec1cd0691adda8e6b1af28321532d50bd9af5ac06f8c9d33557c080ea0f84fd"
    )


def test_any_identifier_erases_the_patient_and_a_renamed_copy(tmp_path):
    save_series(make_series(PatientID="MRN1", StudyInstanceUID="1.9"), tmp_path / "data/s1")
    save_nifti(tmp_path / "data/s2.nii", 1)
    save_nifti(tmp_path / "data/s3.nii", 2)
    (tmp_path / "data/labels.csv").write_text("scan,patient,label\ns1,X,a\ns2,X,a\ns3,Y,a\nnew,Z,a")
    first, second, _ = build_site(tmp_path).records
    patient_ids = find_patient_ids(tmp_path / "cache", "mrn1")
    assert patient_ids == {"x", "mrn1", "study:1.9", "s2.nii", first.content_hash, second.content_hash}
    assert patient_ids == first.patient_ids and purge_patient(tmp_path / "cache", "mrn1") == 2
    (tmp_path / "data/s2.nii").rename(tmp_path / "data/new.nii")
    dataset = build_site(tmp_path, forgotten=patient_ids)
    assert (get_patients(dataset), dataset.forgotten) == ({"s3.nii": "Y"}, 2)
    assert len(list(tmp_path.glob("cache/v*/*/*.*"))) == 1


def test_each_scan_is_compared_with_a_few_others(tmp_path, monkeypatch):
    for seed in range(40):
        save_nifti(tmp_path / f"data/a/{seed}.nii", seed)
    comparisons = []
    monkeypatch.setattr(duplicates, "is_near_duplicate", lambda *pair: comparisons.append(pair))
    build_site(tmp_path, (8, 8, 8))
    assert 40 <= len(comparisons) <= 40 * duplicates.NEIGHBOUR_COUNT


def test_smooth_scans_of_similar_patients_stay_apart(tmp_path):
    cohort.write_scans(
        tmp_path / "data", np.random.default_rng(0), "normal", [cohort.SITES["site6"].scanner] * 25
    )
    for shape in ((16, 32, 48), (8, 12, 16)):
        assert len(set(get_patients(build_site(tmp_path, shape)).values())) == 25
