"""Public scans, against SimpleITK and pydicom."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.io.dicom.headers import read_slices
from crossmix_client.data.preprocessing.pipeline import prepare_scan
from crossmix_client.data.volume import LPS
from crossmix_client.methods.exchanges.styles import clip_style_coefficients, reconstruct_style
from crossmix_client.methods.style.filters import StyleFilter
from crossmix_client.methods.style.spectrum import compute_log_gain, measure_styles
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.rejections import RejectionReason
from support.ct_exports import read_only_scan


def read_pixels(image):
    hu = sitk.GetArrayFromImage(image)
    return np.where(hu <= -1500, -1000, hu)


@pytest.mark.parametrize("series", ["chest/lidc-0001", "chest/ricord-covid", "kernels/B70f"])
def test_series_equal_simpleitk(real, series):
    volume = read_only_scan(real / series)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(real / series)))
    assert np.array_equal(volume.hu, read_pixels(image))
    corner = [side - 1 for side in image.GetSize()]
    for index in ([0, 0, 0], corner):
        assert (LPS @ volume.affine @ [*index, 1])[:3] == pytest.approx(
            image.TransformIndexToPhysicalPoint(index), abs=0.01
        )


def test_every_syntax_gives_the_same_slice(real):
    files = sorted((real / "forms/syntaxes").iterdir())
    clean = read_pixels(sitk.ReadImage(files[0]))
    for file in files:
        lossy = file.stem.rpartition(".")[2] in ("50", "51", "53", "55", "81", "91")
        assert np.abs(read_only_scan(file).hu - clean).mean() <= (15 if lossy else 0), file.name


def test_a_tilted_uneven_series_ends_on_its_true_slices(real):
    volume = read_only_scan(real / "forms/tilted-uneven")
    images = map(sitk.ReadImage, (real / "forms/tilted-uneven").iterdir())
    images = sorted(images, key=lambda image: image.GetOrigin()[2])
    for index, image in ((0, images[0]), (len(volume.hu) - 1, images[-1])):
        assert np.array_equal(volume.hu[index], read_pixels(image)[0])
        index_mm = image.TransformIndexToPhysicalPoint([100, 400, 0])
        assert (LPS @ volume.affine @ [100, 400, index, 1])[:3] == pytest.approx(index_mm, abs=0.01)


def test_a_dicomdir_tree(real):
    found = find_scans(real / "forms/dicomdir")
    assert [scan.name for scan in found.scans] == ["77654033/CT2", "98892001/CT5N"]
    assert {refused.reason for refused in found.refused} == {RejectionReason.NOT_CT}


def test_two_kernels_give_one_mask(real):
    sharp, soft = (
        prepare_scan(
            read_only_scan(real / "kernels" / kernel), PreprocessingConfig(shape=(64, 160, 224))
        ).mask
        > 127
        for kernel in ("B70f", "B40f")
    )
    assert 2 * (sharp & soft).sum() / (sharp.sum() + soft.sum()) >= 0.98


def test_a_shared_style_turns_one_kernel_into_the_other(real):
    """Both styles come from the upper half of the slices, and are tried on the lower."""
    sharp, soft = (
        torch.from_numpy(read_only_scan(real / "kernels" / kernel).hu).float().unflatten(0, (2, -1))
        for kernel in ("B70f", "B40f")
    )
    own, expected = (
        reconstruct_style(clip_style_coefficients(measure_styles(scan[1:])[0])) for scan in (sharp, soft)
    )
    change = compute_log_gain(own, expected)[None]
    restyled = StyleFilter.draw_random(change, np.random.default_rng(0), strength=0).apply_to(sharp[:1])
    before, after = (float((scan - soft[:1]).square().mean().sqrt()) for scan in (sharp[:1], restyled))
    print(f"RMSE {before:.1f} HU before, and {after:.1f} after")
    assert before >= 3 * after


@pytest.mark.filterwarnings("ignore")
def test_skimming_agrees_with_pydicom_on_its_own_odd_files():
    compared = 0
    for path in (Path(pydicom.__file__).parent / "data").glob("*_files/*.dcm"):
        try:
            image = pydicom.dcmread(path, force=True)
            int(image.get("NumberOfFrames") or 1)
            expected = image.Rows, image.Columns, image.get("PatientID") or "", image.PixelData[:4]
        except Exception:
            continue
        first = read_slices(path)[0]
        start = b"" if first.file.syntax.endswith(".99") else path.read_bytes()[first.file.pixel_start :][:4]
        assert (
            first.get_integer("Rows"),
            first.get_integer("Columns"),
            first.get_text("PatientID"),
            start or expected[3],
        ) == expected
        compared += 1
    assert compared > 50
