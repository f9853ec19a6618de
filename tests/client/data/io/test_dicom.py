"""Every form of export gives the same HU at the same place in the patient."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.reader import read_volume
from crossmix_client.data.volume import ScanRejectedError
from crossmix_common.core.rejections import RejectionReason
from support.ct_exports import (
    DEFLATED_FRAMES,
    ENCAPSULATED,
    JPEG_XL,
    build_item,
    error_hu,
    make_series,
    read_only_scan,
    save,
    save_enhanced,
    save_series,
    stored_values,
)

NATIVE = [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]
SYNTAXES = [
    *NATIVE,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    JPEG_XL,
    ENCAPSULATED,
    DEFLATED_FRAMES,
]


def assert_true(path, slices=8, tolerance_hu=0.51):
    volume = read_only_scan(path)
    assert volume.hu.shape == (slices, 12, 18)
    assert error_hu(volume) < tolerance_hu


def get_rejection(path):
    with pytest.raises(ScanRejectedError) as caught:
        read_only_scan(path)
    return caught.value


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "storage",
    [{}, {"BitsStored": 12}, {"BitsStored": 12, "PixelRepresentation": 0, "RescaleIntercept": -1024}],
    ids=["signed 16", "signed 12", "unsigned 12"],
)
def test_transfer_syntaxes(tmp_path, syntax, storage):
    save_series(make_series([0, 2, 4], **storage), tmp_path, syntax)
    assert_true(tmp_path, 3)


@pytest.mark.parametrize("syntax", NATIVE)
def test_no_preamble(tmp_path, syntax):
    save_series(make_series(), tmp_path, syntax, bare=True)
    assert_true(tmp_path)


@pytest.mark.parametrize("undefined_lengths", [False, True])
@pytest.mark.parametrize("syntax", [*SYNTAXES[:5], uid.JPEGLosslessSV1])
def test_enhanced_with_shuffled_frames(tmp_path, syntax, undefined_lengths):
    images = make_series([4, 0, 6, 2])
    images[2].RescaleIntercept = -1024
    save_enhanced(images, tmp_path / "ct", syntax, undefined_lengths=undefined_lengths)
    assert_true(tmp_path / "ct", 4)


@given(
    angles=st.tuples(*[st.sampled_from([0, 90, 180, 7, -33])] * 3),
    tilt=st.sampled_from([0, 0.33, -0.5]),
    step_mm=st.sampled_from([-2.5, 0.625, 3]),
)
def test_any_orientation_tilt_and_direction(angles, tilt, step_mm):
    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    images = make_series(
        np.arange(5) * step_mm, orientation=axes[:2].ravel(), travel=axes[2] + tilt * axes[1]
    )
    with tempfile.TemporaryDirectory() as directory:
        save_series(images, Path(directory))
        assert_true(Path(directory), 5)


def test_instance_numbers_and_rounding_are_ignored(tmp_path):
    images = make_series()
    for number, image in zip([3, 1, 1, 8, None, 2, 7, 5], images, strict=True):
        image.InstanceNumber = number
    images[3].ImageOrientationPatient = [0.999999, 0.00001, 0, 0, 1, 0]
    save_series(images, tmp_path)
    assert_true(tmp_path)


@pytest.mark.parametrize(
    ("heights_mm", "slices"),
    [([0, 2, 4, 8, 10], 6), ([0, 1, 2, 3, 4, 9, 14, 19], 20), ([0, 2, 4.6, 6, 8], 7)],
)
def test_uneven_steps_are_resampled_on_true_positions(tmp_path, heights_mm, slices):
    save_series(make_series(heights_mm), tmp_path)
    assert_true(tmp_path, slices, 1.01)


def test_slope_and_intercept_by_slice(tmp_path):
    images = make_series()
    for index, image in enumerate(images):
        image.RescaleSlope, image.RescaleIntercept = 1 / (1 + index), -100 * index
    save_series(images, tmp_path)
    assert_true(tmp_path, tolerance_hu=1.01)


def test_overlay_bits_are_not_pixels(tmp_path):
    for n, image in enumerate(make_series(BitsStored=12, PixelRepresentation=0, RescaleIntercept=-1024)):
        save(image, tmp_path / str(n), frames=[stored_values(image) | 0x8000])
    assert_true(tmp_path)


@pytest.mark.parametrize(
    ("padding_hu", "declared"), [(-3024, None), (-1500, -1500), (-1200, -1200), (3071, 3071), (0, 0)]
)
def test_padding_is_air_and_tissue_of_that_value_is_not(tmp_path, padding_hu, declared):
    images = make_series([0, 2, 6, 8])
    for image in images:
        image.hu[:2, :3], image.hu[6, 6] = padding_hu, 0
        if declared is not None:
            image.add_new("PixelPaddingValue", "SS", declared)
    save_series(images, tmp_path)
    hu = read_only_scan(tmp_path).hu
    assert (hu[:, :2, :3] == -1000).all() and (hu[:, 6, 6] == 0).all()


def test_nested_folders_copies_and_strays(tmp_path):
    images = make_series()
    files = save_series(images[:5], tmp_path / "a" / "b") + save_series(images[5:], tmp_path / "a" / "c")
    shutil.copy(files[2], tmp_path / "a" / "copy.txt")
    same = {key: images[0].get(key) for key in ("StudyInstanceUID", "SeriesInstanceUID")}
    save_series(make_series([1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **same), tmp_path)
    save_series(make_series([1], orientation=(1, 0, 0, 0, 0, -1), **same), tmp_path / "a" / "b")
    (tmp_path / "notes.xml").write_text("<notes/>")
    (tmp_path / "junk").write_bytes(b"\x08\x00" + bytes(range(256)))
    (tmp_path / "empty").touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert_true(tmp_path)
    assert find_scans(tmp_path).refused == []


def test_a_long_header_with_look_alikes_in_sequences(tmp_path):
    images = make_series([0, 2, 4])
    for image in images:
        image.private_block(0x0009, "VENDOR", create=True).add_new(1, "OB", bytes(100_000))
        image.IconImageSequence = build_item(
            Rows=2, Columns=2, BitsAllocated=8, PixelData=b"icon", RescaleSlope=9
        )
        image["IconImageSequence"].is_undefined_length = True
        image.IconImageSequence[0].is_undefined_length_sequence_item = True
    save_series(images, tmp_path, uid.JPEGLosslessSV1, fragments=3)
    assert_true(tmp_path, 3)


def test_a_second_pass_is_left_out_and_consecutive_ones_are_kept(tmp_path):
    first = make_series()
    for index, image in enumerate(first):
        image.AcquisitionNumber = 1 + index // 4
    same = {key: first[0].get(key) for key in ("StudyInstanceUID", "SeriesInstanceUID")}
    again = make_series([1, 3, 5, 7], AcquisitionNumber=3, **same)
    for image in again:
        image.hu += 100
    save_series(first + again, tmp_path)
    assert_true(tmp_path)


@pytest.mark.parametrize(
    ("rival", "why"),
    [
        ({"heights_mm": [0, 1, 2]}, "covers much less"),
        ({"heights_mm": range(20), "SeriesDescription": "Abdomen 1.0"}, "another body part"),
        ({"heights_mm": range(15), "orientation": (1, 0, 0, 0, 0, -1)}, "not axial"),
        ({"heights_mm": range(15), "ImageType": ["DERIVED", "SECONDARY", "MPR"]}, "derived"),
        ({"heights_mm": range(15), "ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MIP"]}, "a projection"),
        ({"heights_mm": [0, 7, 14]}, "further apart"),
        ({"SeriesNumber": 9}, "comes later"),
    ],
)
def test_one_series_of_a_study_is_chosen(tmp_path, rival, why):
    expected = make_series(SeriesNumber=5)
    other = make_series(**{"SeriesNumber": 1, "StudyInstanceUID": expected[0].StudyInstanceUID, **rival})
    save_series(expected + other, tmp_path)
    (scan,) = find_scans(tmp_path).scans
    assert scan.series.uid == expected[0].SeriesInstanceUID
    assert why in scan.passed_over[0][1]


def test_patients_in_one_folder_get_a_scan_each(tmp_path):
    first = make_series(PatientID="A")
    same = {key: first[0].get(key) for key in ("StudyInstanceUID", "SeriesInstanceUID")}
    save_series(
        first + make_series([1, 3, 5], PatientID="Bø", SpecificCharacterSet="ISO_IR 100", **same), tmp_path
    )
    scans = find_scans(tmp_path).scans
    assert {scan.patient: len(read_volume(scan).hu) for scan in scans} == {"A": 8, "Bø": 3}
    assert len({scan.name for scan in scans}) == 2


@pytest.mark.parametrize("heights_mm", [[0, 2, 4, 10, 12], [0, 20, 22, 24], [0, 2, 4, 14, 24], [0, 90]])
def test_a_gap_is_refused(tmp_path, heights_mm):
    save_series(make_series(heights_mm), tmp_path)
    assert get_rejection(tmp_path).reason is RejectionReason.GAP


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_truncated_pixels_are_refused(tmp_path, syntax):
    file = save_series(make_series([0, 2, 4]), tmp_path, syntax)[1]
    file.write_bytes(file.read_bytes()[:-40])
    refused = get_rejection(tmp_path)
    assert refused.reason is RejectionReason.UNREADABLE and file.name in str(refused)


def test_a_file_cut_within_its_header_is_reported(tmp_path):
    file = save_series(make_series(), tmp_path)[3]
    file.write_bytes(file.read_bytes()[:500])
    assert [refused.name for refused in find_scans(tmp_path).refused] == [file.name]
    assert_true(tmp_path, tolerance_hu=1.01)


def test_different_images_at_one_position_are_refused(tmp_path):
    images = make_series([0, 2, 2, 4])
    images[2].hu += 50
    save_series(images, tmp_path)
    assert get_rejection(tmp_path).reason is RejectionReason.GEOMETRY


def test_a_lost_intercept_is_refused_despite_padding(tmp_path):
    images = make_series()
    for image in images:
        image.hu += 1024
        image.hu[0, 0] = -2000
        del image.RescaleIntercept
    save_series(images, tmp_path)
    assert get_rejection(tmp_path).reason is RejectionReason.NOT_HU


def test_one_slice_without_its_intercept_is_refused(tmp_path):
    images = make_series(RescaleIntercept=-1024)
    del images[3].RescaleIntercept
    save_series(images, tmp_path)
    assert get_rejection(tmp_path).reason is RejectionReason.NOT_HU


def test_decimal_commas(tmp_path):
    for file in save_series(make_series(RescaleSlope="0.5"), tmp_path):
        file.write_bytes(file.read_bytes().replace(b"0.5 ", b"0,5 ").replace(b"1.5\\1.25", b"1,5\\1,25"))
    assert_true(tmp_path)


@pytest.mark.parametrize(
    "change",
    [lambda n: {"PatientID": f"P{n}"}, lambda n: {"PixelSpacing": [1 + (n > 4), 1]}],
    ids=["a PatientID each", "two fields of view"],
)
def test_a_series_in_pieces_is_refused(tmp_path, change):
    for index, image in enumerate(make_series()):
        image.update(change(index))
        save(image, tmp_path / str(index))
    found = find_scans(tmp_path)
    assert not found.scans and [refused.reason for refused in found.refused] == [RejectionReason.GEOMETRY]


def test_a_material_map_is_refused(tmp_path):
    save_series(make_series(RescaleType="MGML"), tmp_path)
    assert get_rejection(tmp_path).reason is RejectionReason.NOT_HU


def test_other_modalities_are_refused(tmp_path):
    save_series(make_series(Modality="MR"), tmp_path)
    found = find_scans(tmp_path)
    assert not found.scans and [refused.reason for refused in found.refused] == [RejectionReason.NOT_CT]


def test_size_is_refused_from_the_header(tmp_path):
    for file in save_series(make_series(), tmp_path):
        image = pydicom.dcmread(file)
        image.Rows = image.Columns = 60_000
        image.save_as(file)
    assert get_rejection(tmp_path).reason is RejectionReason.TOO_LARGE


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEGLosslessSV1, uid.RLELossless])
def test_damage_anywhere_raises_nothing_but_a_refusal(tmp_path, syntax):
    rng = np.random.default_rng(0)
    file = save_series(make_series([0, 2, 4]), tmp_path, syntax)[1]
    whole, outcomes = file.read_bytes(), set()
    for _ in range(100):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(128, len(whole), 3)] = rng.integers(0, 256, 3)
        file.write_bytes(damaged)
        for scan in find_scans(tmp_path).scans:
            try:
                outcomes.add(read_volume(scan).hu.ndim)
            except ScanRejectedError as refused:
                outcomes.add(refused.reason)
    assert {3, RejectionReason.UNREADABLE} <= outcomes
