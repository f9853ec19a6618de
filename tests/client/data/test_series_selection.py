import numpy as np
import pytest

from crossmix_client.data import series_selection
from crossmix_client.data.discovery import DiscoveryIndex, find_scans
from crossmix_client.data.reader import read_volume
from crossmix_client.data.volume import ScanRejectedError
from support.chest_phantom import X, Y, build_abdomen, build_chest, save_dicom, save_volume
from support.ct_exports import read_only_scan

CHEST, ABDOMEN = build_chest(), build_abdomen(10)
MIP = np.max([CHEST[start : start + 38] for start in range(3)], axis=0)
DERIVED = ["DERIVED", "PRIMARY", "AXIAL"]


@pytest.mark.parametrize(
    ("hu", "attributes", "reason"),
    [
        (ABDOMEN, {"SeriesDescription": "腹部", "SpecificCharacterSet": "ISO_IR 192"}, "less of the lungs"),
        (ABDOMEN, {"BodyPartExamined": "CHEST"}, "less of the lungs"),
        (np.where(np.hypot(X, Y) < 80, CHEST, -1000), {}, "less of the lungs"),
        (CHEST, {"ImageType": [*DERIVED, "CT_SOM5 MIP"]}, "a projection"),
        (CHEST, {"ImageType": DERIVED, "SeriesDescription": "Lunge MinIP 10/2"}, "a projection"),
        (MIP, {"ImageType": DERIVED, "SliceThickness": 24}, "a projection"),
    ],
    ids=["abdomen", "mislabelled abdomen", "cardiac field", "MIP", "MinIP", "unlabelled MIP"],
)
def test_a_thinner_series_loses_to_the_one_that_shows_the_lungs(tmp_path, hu, attributes, reason):
    save_dicom(tmp_path / "chest", CHEST[::2], step_mm=16, SeriesNumber=3, ImageType=DERIVED)
    save_dicom(tmp_path / "other", hu, **attributes)
    (scan,) = find_scans(tmp_path).scans
    assert scan.name == "chest" and reason in scan.passed_over[0][1]


def test_only_the_preferred_series_is_decoded_if_it_is_whole_and_only_once(tmp_path, monkeypatch):
    save_dicom(tmp_path / "thin", CHEST, SeriesDescription="Thin for MIP", SliceThickness=1)
    save_dicom(tmp_path / "thick", CHEST[::2], step_mm=16)
    index = DiscoveryIndex()
    (scan,) = find_scans(tmp_path, index).scans
    assert scan.name == "thin" and list(index.profiles) == [scan.fingerprint]
    decoded = []
    monkeypatch.setattr(series_selection, "measure_lung_profile", decoded.append)
    assert find_scans(tmp_path, index).scans == [scan] and not decoded


def test_a_projection_alone_is_refused(tmp_path):
    save_dicom(tmp_path / "dicom", MIP[:4], ImageType=[*DERIVED, "MIP"])
    found = find_scans(tmp_path / "dicom")
    assert not found.scans and "projection" in found.refused[0].message
    with pytest.raises(ScanRejectedError, match="projection"):
        read_only_scan(save_volume(tmp_path / "mip.nii", MIP))


@pytest.mark.parametrize(("chest_number", "offset_mm"), [(1, 4), (2, 4), (2, 0)])
def test_the_chest_acquisition_is_used_alone(tmp_path, chest_number, offset_mm):
    series = {"SeriesInstanceUID": "1.9.1"}
    save_dicom(tmp_path, CHEST, AcquisitionNumber=chest_number, **series)
    save_dicom(tmp_path, ABDOMEN, -320 + offset_mm, AcquisitionNumber=3 - chest_number, **series)
    assert np.array_equal(read_only_scan(tmp_path).hu, CHEST)


def test_overlapping_halves_are_joined_at_one_level(tmp_path):
    save_dicom(tmp_path, CHEST[:22], AcquisitionNumber=1, SeriesInstanceUID="1.9.1")
    save_dicom(tmp_path, CHEST[18:] + 5, 18 * 8, AcquisitionNumber=2, SeriesInstanceUID="1.9.1")
    offsets = (read_only_scan(tmp_path).hu - CHEST)[:, 0, 0].tolist()
    assert offsets in ([0] * 22 + [5] * 18, [0] * 18 + [5] * 22)


def test_interleaved_acquisitions_without_numbers_are_refused(tmp_path):
    save_dicom(tmp_path, CHEST[:20], SeriesInstanceUID="1.9.1")
    save_dicom(tmp_path, np.roll(build_chest(1)[:20], 2, axis=1), 4, SeriesInstanceUID="1.9.1")
    with pytest.raises(ScanRejectedError, match="alternate between two acquisitions"):
        read_volume(find_scans(tmp_path).scans[0])
