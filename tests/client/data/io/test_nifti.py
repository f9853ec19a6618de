import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from crossmix_client.data.preprocessing.pipeline import prepare_scan
from crossmix_client.data.volume import ScanRejectedError, Volume
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.rejections import RejectionReason
from support.ct_exports import error_hu, read_only_scan, true_hu

SHAPE = (30, 24, 20)


def build_patient(affine):
    ras_mm = nib.affines.apply_affine(affine, np.moveaxis(np.indices(SHAPE), 0, -1))
    return true_hu(ras_mm * [-1, -1, 1])


@given(
    angles=st.tuples(*[st.sampled_from([0, 90, 180, 270, 12])] * 3),
    shear=st.sampled_from([0, 0.3]),
    mirror=st.sampled_from([1, -1]),
    kind=st.sampled_from([np.uint16, np.int16, np.float32]),
)
def test_any_affine_and_scaling_gives_the_same_upright_patient(angles, shear, mirror, kind):
    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ [
        [mirror, 0, 0],
        [0, 1.2, shear],
        [0, 0, 1.5],
    ]
    affine = nib.affines.from_matvec(axes, -axes @ SHAPE / 2)
    with tempfile.TemporaryDirectory() as directory:
        nib.save(
            nib.Nifti1Image(build_patient(affine), affine, dtype=kind), path := Path(directory, "ct.nii.gz")
        )
        volume = read_only_scan(path)
    assert error_hu(volume) < 0.51
    prepared = prepare_scan(volume, PreprocessingConfig(shape=(12, 12, 12), lung_mask=False))
    assert nib.aff2axcodes(prepared.affine) == ("L", "P", "S")
    middle = Volume(prepared.hu[5:7, 5:7, 5:7], prepared.affine @ nib.affines.from_matvec(np.eye(3), [5] * 3))
    assert error_hu(middle) < 4


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda hu: (hu - hu.min()) / np.ptp(hu), RejectionReason.NOT_HU),
        (lambda hu: hu + 1024, RejectionReason.NOT_HU),
        (lambda hu: np.stack([hu, hu], axis=-1), RejectionReason.GEOMETRY),
    ],
)
def test_what_is_not_one_ct_is_refused(tmp_path, change, reason):
    nib.save(nib.Nifti1Image(change(build_patient(np.eye(4))), np.eye(4)), tmp_path / "ct.nii")
    with pytest.raises(ScanRejectedError) as caught:
        read_only_scan(tmp_path)
    assert caught.value.reason is reason


def test_size_is_refused_from_the_header(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    (tmp_path / "ct.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(ScanRejectedError) as caught:
        read_only_scan(tmp_path)
    assert caught.value.reason is RejectionReason.TOO_LARGE


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_archive_is_refused(tmp_path, damage):
    nib.save(nib.Nifti1Image(build_patient(np.eye(4)), np.eye(4)), path := tmp_path / "ct.nii.gz")
    content = bytearray(path.read_bytes())
    content[-6] ^= 1  # in the checksum, as damage that still inflates would show
    path.write_bytes(content[: len(content) // 2] if damage == "cut" else content)
    with pytest.raises(ScanRejectedError) as caught:
        read_only_scan(tmp_path)
    assert caught.value.reason is RejectionReason.UNREADABLE


@pytest.mark.parametrize(
    ("sform_scale", "cause"),
    [([-1, 1, -1], r"orientation \(RAS and LAI\)"), ([-1, 1, 1], "orientation"), ([1, 1, 2], "voxel size")],
)
def test_a_qform_that_contradicts_the_sform_is_refused(tmp_path, sform_scale, cause):
    image = nib.Nifti1Image(build_patient(np.eye(4)), None)
    image.set_qform(np.diag([2, 2, 3, 1]), 1)
    image.set_sform(np.diag([2, 2, 3, 1]) * [*sform_scale, 1], 2)
    nib.save(image, tmp_path / "ct.nii")
    with pytest.raises(ScanRejectedError, match=f"qform and sform disagree on its {cause}"):
        read_only_scan(tmp_path)


def test_a_qform_without_the_gantry_tilt_is_accepted(tmp_path):
    sform = nib.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 1.1], [0, 0, 2]]))
    image = nib.Nifti1Image(build_patient(sform), sform)
    image.set_qform(np.diag([1, 1, 2, 1]), 1, update_affine=False)
    nib.save(image, tmp_path / "ct.nii")
    assert error_hu(read_only_scan(tmp_path)) < 0.51


@pytest.mark.parametrize("shape", [(512, 512, 3), (3, 512, 512)])
def test_a_scanner_matrix_with_an_identity_affine_is_refused(tmp_path, shape):
    nib.save(nib.Nifti1Image(np.full(shape, -1000, np.int16), np.eye(4)), tmp_path / "ct.nii")
    with pytest.raises(ScanRejectedError, match="identity affine"):
        read_only_scan(tmp_path)


def test_extensions_are_skipped_and_huge_ones_are_refused_unread(tmp_path):
    image = nib.Nifti1Image(build_patient(np.eye(4)), np.eye(4))
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", bytes(1000)))
    nib.save(image, path := tmp_path / "ct.nii")
    assert error_hu(read_only_scan(path)) < 0.51
    image.header["vox_offset"] = 2e9
    path.write_bytes(image.header.binaryblock + bytes(1000))
    with pytest.raises(ScanRejectedError, match="extensions take 1,907 MiB"):
        read_only_scan(path)
