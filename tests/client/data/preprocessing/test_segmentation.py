import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import ndimage

from crossmix_client.data.preprocessing.mask_export import compute_native_mask
from crossmix_client.data.preprocessing.morphology import dilate_mask
from crossmix_client.data.single_scan import read_single_scan
from crossmix_client.data.volume import ScanRejectedError
from crossmix_common.core.rejections import RejectionReason
from support.diseased_chest import (
    CONSOLIDATION,
    GROUND_GLASS,
    LUNGS,
    SPACING_MM,
    STOMACH,
    TRUNK,
    X,
    Y,
    build_chest,
    build_ellipsoid,
    build_volume,
    compute_dice,
)


def compute_mask(hu, scale=1.0):
    return compute_native_mask(build_volume(hu, scale)) > 0


@pytest.mark.parametrize("scale", [1.0, 0.6, 0.35], ids=["adult", "child", "infant"])
def test_mask_includes_disease_and_excludes_other_tissue(scale):
    mask = compute_mask(build_chest(), scale)
    assert mask[LUNGS].mean() > 0.96
    assert mask[GROUND_GLASS].mean() > 0.85 and mask[CONSOLIDATION].mean() > 0.7
    assert mask[~dilate_mask(LUNGS, 6, SPACING_MM)].sum() < 0.01 * LUNGS.sum()
    assert mask[STOMACH].mean() < 0.02


@pytest.mark.parametrize(("blur", "noise_hu", "offset_hu"), [(1, 10, -20), (0, 80, 20)])
def test_mask_is_invariant_to_the_scanner(blur, noise_hu, offset_hu):
    clean = ndimage.gaussian_filter(build_chest(), 0.5)
    noise = noise_hu * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    degraded = ndimage.gaussian_filter(clean, blur) + noise + offset_hu
    assert compute_dice(compute_mask(clean), compute_mask(degraded)) > 0.975


def test_lungs_cut_by_the_field_of_view_are_found():
    in_view = np.hypot(X, Y) < 125
    assert compute_dice(compute_mask(np.where(in_view, build_chest(), -1000)), LUNGS & in_view) > 0.95


@pytest.mark.parametrize(
    "hu",
    [
        np.full(X.shape, -1000),
        np.where(np.maximum(np.abs(X), np.abs(Y)) < 100, 40, -1000),
        np.where(TRUNK & ~build_ellipsoid((30, -30, 50), (55, 40, 55)), 40, -1000),
        np.select(
            [build_ellipsoid((0, 0, 0), radii) for radii in ((80, 85, 65), (88, 93, 73))], [30, 900], -1000
        ),
    ],
    ids=["air", "box", "abdomen", "head"],
)
def test_scan_without_lungs_is_rejected(hu):
    with pytest.raises(ScanRejectedError) as caught:
        compute_mask(hu)
    assert caught.value.reason is RejectionReason.NO_LUNGS


def test_threads_compute_identical_masks():
    hu = build_chest()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compute_mask, [hu, hu])
    assert np.array_equal(first, second)


def test_segmentation_does_not_import_torch():
    code = "import sys, crossmix_client.data.preprocessing.segmentation; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_real_head_is_rejected(real):
    with pytest.raises(ScanRejectedError, match="No lungs"):
        compute_native_mask(read_single_scan(real / "forms/tilted-uneven"))
