import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.volume import ScanRejectedError
from support.ct_exports import error_hu, read_only_scan, true_hu

SPACING_MM, ORIGIN_MM = [1.25, 1.5, 2.0], [-11.0, -7.0, 3.0]
AXES = Rotation.from_euler("xyz", [90, 12, 180], degrees=True).as_matrix()
HU = true_hu(np.moveaxis(np.indices((6, 7, 8))[::-1], 0, -1) @ (AXES * SPACING_MM).T + ORIGIN_MM)


def write_image(path, dtype=np.int16, *, is_compressed=False):
    image = sitk.GetImageFromArray(np.rint(HU).astype(dtype))
    image.SetSpacing(SPACING_MM)
    image.SetOrigin(ORIGIN_MM)
    image.SetDirection(AXES.ravel().tolist())
    sitk.WriteImage(image, path, is_compressed)
    return path


@pytest.mark.parametrize("suffix", ["nrrd", "nhdr", "mha", "mhd"])
@pytest.mark.parametrize(("dtype", "is_compressed"), [(np.int16, False), (np.float32, True)])
def test_files_from_itk_give_true_hu_at_true_positions(tmp_path, suffix, dtype, is_compressed):
    write_image(tmp_path / f"ct.{suffix}", dtype, is_compressed=is_compressed)
    volume = read_only_scan(tmp_path)
    assert volume.hu.shape == HU.shape and error_hu(volume) < 0.51 and not find_scans(tmp_path).refused


def test_big_endian_nrrd_in_ras(tmp_path):
    to_ras = np.array([-1, -1, 1])
    header = {"space": "RAS", "space directions": (AXES * SPACING_MM).T * to_ras}
    nrrd.write(str(tmp_path / "ct.nrrd"), HU.T.astype(">f8"), header | {"space origin": ORIGIN_MM * to_ras})
    assert error_hu(read_only_scan(tmp_path)) < 0.51


def test_a_changed_data_file_changes_the_fingerprint(tmp_path):
    (before,) = find_scans(write_image(tmp_path / "ct.mhd").parent).scans
    (tmp_path / "ct.raw").write_bytes(b"shorter")
    assert find_scans(tmp_path).scans[0].fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("ct.mha", b"DimSize = 8 7 6", b"DimSize = 8 7 7", "unreadable"),
        ("ct.mha", b"DimSize = 8 7 6", b"DimSize = 8 7 5", "unreadable"),
        ("ct.mha", b"DimSize = 8 7 6", b"DimSize = 4000 4000 4000", "too_large"),
        ("ct.mha", b"TransformMatrix", b"Comment", "geometry"),
        ("ct.mhd", b"= ct.", b"= ../ct.", "unreadable"),
        ("ct.nrrd", b"space: left-posterior-superior", b"space dimension: 3", "geometry"),
    ],
)
@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_wrong_header_is_refused(tmp_path, name, old, new, reason, is_compressed):
    path = write_image(tmp_path / name, is_compressed=is_compressed)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ScanRejectedError) as caught:
        read_only_scan(tmp_path)
    assert caught.value.reason == reason
