import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner
from scipy.spatial.transform import Rotation

from crossmix.commands.model.convert import convert
from crossmix_client.data.io.nifti import write_nifti
from crossmix_client.data.preprocessing.mask_export import compute_native_mask
from crossmix_client.data.volume import Volume
from support.diseased_chest import AFFINE, LUNGS, build_chest, build_volume, compute_dice


@pytest.mark.parametrize("tilt_degrees", [0, 8])
def test_mask_follows_the_storage_order_and_tilt(tilt_degrees):
    affine = (AFFINE * [1, -1, 1, 1])[:, [2, 0, 1, 3]]
    affine[:3] = Rotation.from_euler("x", tilt_degrees, degrees=True).as_matrix() @ affine[:3]
    hu, expected = (values[:, ::-1].transpose(1, 2, 0) for values in (build_chest().astype(np.int16), LUNGS))
    assert compute_dice(compute_native_mask(Volume(hu, affine)) > 0, expected) > 0.96


def run_convert(directory, mask_name):
    write_nifti(build_volume(build_chest()), directory / "scan.nii")
    arguments = [directory / "scan.nii", directory / "out.nii", "--mask", directory / mask_name]
    return CliRunner().invoke(convert, list(map(str, arguments)))


def test_convert_writes_the_mask_on_the_voxels_of_the_output(tmp_path):
    assert run_convert(tmp_path, "lungs.nii.gz").exit_code == 0
    scan, mask = nib.load(tmp_path / "out.nii"), nib.load(tmp_path / "lungs.nii.gz")
    assert np.array_equal(scan.affine, mask.affine)
    assert compute_dice(mask.get_fdata().T == 1, LUNGS) > 0.97


@pytest.mark.parametrize("mask_name", ["scan.nii", "out.nii", "scan_mask.nii"])
def test_convert_does_not_overwrite_its_inputs_or_output(tmp_path, mask_name):
    write_nifti(build_volume(LUNGS), tmp_path / "scan_mask.nii")
    assert "would overwrite" in str(run_convert(tmp_path, mask_name).exception)
    assert not (tmp_path / "out.nii").exists()
