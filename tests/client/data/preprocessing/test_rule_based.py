import numpy as np
import pytest
from scipy import ndimage

from crossmix_client.data.preprocessing.body import find_body
from crossmix_client.data.preprocessing.morphology import dilate_mask
from crossmix_client.data.preprocessing.rule_based import find_lungs
from crossmix_client.data.volume import ScanRejectedError
from crossmix_common.core.rejections import RejectionReason
from support.diseased_chest import (
    CONSOLIDATION,
    GROUND_GLASS,
    LUNGS,
    SPACING_MM,
    TRUNK,
    X,
    build_chest,
    compute_dice,
)


def compute_mask(hu, version=2):
    return find_lungs(hu, find_body(hu, SPACING_MM), SPACING_MM, version)


def test_version_2_excludes_partial_volume_in_the_end_slices():
    whole = ndimage.gaussian_filter(build_chest(), (3, 0.5, 0.5))
    end = np.flatnonzero(LUNGS.any(axis=(1, 2)))[-1]
    expected = compute_mask(whole)[end].sum()
    assert (
        compute_mask(whole[: end + 1])[-1].sum()
        <= expected
        < compute_mask(whole[: end + 1], version=1)[-1].sum() - 50
    )


def test_mask_includes_disease_and_excludes_other_tissue():
    mask = compute_mask(build_chest())
    assert mask[LUNGS].mean() > 0.99
    assert mask[GROUND_GLASS].mean() > 0.95 and mask[CONSOLIDATION].mean() > 0.85
    assert not mask[~dilate_mask(LUNGS, 6, SPACING_MM)].any()


@pytest.mark.parametrize(("blur", "noise_hu", "offset_hu"), [(1, 10, -20), (0, 80, 20)])
def test_mask_is_invariant_to_the_scanner(blur, noise_hu, offset_hu):
    clean = ndimage.gaussian_filter(build_chest(), 0.5)
    noise = noise_hu * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    first, second = (
        compute_mask(clean),
        compute_mask(ndimage.gaussian_filter(clean, blur) + noise + offset_hu),
    )
    assert compute_dice(first, second) > 0.985


@pytest.mark.parametrize("hu", [np.where(TRUNK, 40, -1000), np.full(X.shape, -1000)], ids=["solid", "air"])
def test_scan_without_lungs_is_rejected(hu):
    with pytest.raises(ScanRejectedError) as caught:
        compute_mask(hu.astype(np.float32))
    assert caught.value.reason is RejectionReason.NO_LUNGS


def test_infant_lungs_are_rejected_for_their_size():
    hu, spacing_mm = build_chest(), 0.3 * SPACING_MM
    with pytest.raises(ScanRejectedError, match=r"hold 9\d ml, below the size limit of 200 ml"):
        find_lungs(hu, find_body(hu, spacing_mm), spacing_mm, 2)
