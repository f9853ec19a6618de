import nibabel as nib
import numpy as np
import pytest

from crossmix_client.data.io.nifti import write_nifti
from crossmix_client.data.preprocessing.mask_export import compute_native_mask
from crossmix_client.data.single_scan import read_single_scan
from crossmix_client.data.volume import ScanRejectedError
from crossmix_common.core.rejections import RejectionReason
from support.diseased_chest import AFFINE, CONSOLIDATION, LUNGS, TRUNK, X, Z, build_chest, build_volume

SUPPLIED = LUNGS & ~CONSOLIDATION  # differs from the built-in mask
LOBE_INDICES = np.where(X > 0, (Z < 0).astype(int), np.digitize(-Z, [-40, 20]) + 2)


@pytest.fixture
def scan_path(tmp_path):
    write_nifti(build_volume(build_chest()), tmp_path / "p1.nii")
    return tmp_path / "p1.nii"


def build_image(labels, affine=AFFINE, dtype=np.uint8):
    return nib.Nifti1Image(labels.T.astype(dtype), affine)


def build_multilabel(first_lobe_label):
    return np.select([SUPPLIED, TRUNK & (Z < -100), TRUNK], [first_lobe_label + LOBE_INDICES, 5, 51], 0)


def build_named_multilabel():
    image = build_image(build_multilabel(30))
    names = {
        5: "liver",
        30: "lung_upper_lobe_left",
        31: "lung_lower_lobe_left",
        32: "lung_upper_lobe_right",
        33: "lung_middle_lobe_right",
        34: "lung_lower_lobe_right",
    }
    table = "".join(
        f'<Label Key="{key}" Red="1" Alpha="1"><![CDATA[{name}]]></Label>' for key, name in names.items()
    )
    image.header.extensions.append(nib.nifti1.Nifti1Extension(0, table.encode()))
    return image


def compute_mask(scan_path, mask_version=3):
    return compute_native_mask(read_single_scan(scan_path), mask_version) > 0


IMAGES = {
    "lungmask": lambda: build_image(SUPPLIED * (1 + (X > 0))),
    "binary_255": lambda: build_image(SUPPLIED * 255, dtype=np.float32),
    "totalsegmentator_2": lambda: build_image(build_multilabel(10)),
    "totalsegmentator_1": lambda: build_image(build_multilabel(13)),
    "label_table": build_named_multilabel,
    "cropped_and_reoriented": lambda: (
        build_image(SUPPLIED).slicer[8:, 10:, 5:].as_reoriented([[2, -1], [0, 1], [1, -1]])
    ),
    "finer": lambda: build_image(
        SUPPLIED.repeat(2, 0), nib.affines.from_matvec(np.diag([-3, -3, 2]), [0, 0, -1])
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_supplied_mask_replaces_the_built_in_mask(scan_path, name):
    nib.save(IMAGES[name](), scan_path.with_name("p1_mask.nii.gz"))
    assert np.array_equal(compute_mask(scan_path), SUPPLIED)


def test_lobe_files_are_merged(scan_path):
    (directory := scan_path.with_name("p1_mask")).mkdir()
    nib.save(build_image(SUPPLIED & (X > 0)), directory / "lung_upper_lobe_left.nii.gz")
    nib.save(build_image(SUPPLIED & (X < 0)), directory / "lung_upper_lobe_right.nii.gz")
    nib.save(build_image(TRUNK), directory / "liver.nii.gz")
    assert np.array_equal(compute_mask(scan_path), SUPPLIED)


def test_earlier_mask_versions_ignore_a_supplied_mask(scan_path):
    expected = compute_mask(scan_path, 2)
    nib.save(build_image(SUPPLIED), scan_path.with_name("p1_mask.nii"))
    assert np.array_equal(compute_mask(scan_path, 2), expected)


INVALID_IMAGES = {
    "no lung voxel": lambda: build_image(SUPPLIED, np.eye(4)),
    "covers 5.%": lambda: build_image(SUPPLIED & (X > 0)),
    "covers [67].%": lambda: build_image(np.roll(SUPPLIED, 12, axis=1)),
    "times as large": lambda: build_image(TRUNK),
    "not labels": lambda: build_image(SUPPLIED * 0.7, dtype=np.float32),
    "not 3D": lambda: build_image(np.stack([SUPPLIED, SUPPLIED])),
    "no sform": lambda: build_image(SUPPLIED, None),
}


@pytest.mark.parametrize("expected_message", INVALID_IMAGES)
def test_mask_that_does_not_fit_is_rejected(scan_path, expected_message):
    nib.save(INVALID_IMAGES[expected_message](), scan_path.with_name("p1_mask.nii"))
    with pytest.raises(ScanRejectedError, match=f"p1_mask.nii .*{expected_message}") as caught:
        compute_mask(scan_path)
    assert caught.value.reason is RejectionReason.INVALID_MASK


def test_damaged_mask_is_rejected_by_name(scan_path):
    scan_path.with_name("p1_mask.nii.gz").write_bytes(b"not NIfTI")
    with pytest.raises(ScanRejectedError, match=r"p1_mask\.nii\.gz is damaged"):
        compute_mask(scan_path)
