import numpy as np
from scipy import ndimage

from crossmix_client.data.preprocessing.morphology import dilate_mask, erode_mask
from crossmix_client.data.preprocessing.refinement import refine_logits
from support.diseased_chest import LUNGS, SPACING_MM, Y, build_ellipsoid


def refine_mask(logits, hu):
    logits = logits.astype(np.float32)
    refine_logits(logits, hu.astype(np.float32), SPACING_MM)
    return logits > 0


def test_outline_of_blurred_lung_returns_to_the_threshold():
    hu = ndimage.gaussian_filter(np.where(LUNGS, -850.0, 40.0), 2)
    aerated = hu < -400
    assert np.array_equal(refine_mask(np.where(dilate_mask(aerated, 1, np.ones(3)), 3, -3), hu), aerated)


def test_uncertain_voxels_are_included_only_beside_consolidation():
    logits = np.select([erode_mask(LUNGS, 6, SPACING_MM), LUNGS], [3, -0.5], -4)
    mask = refine_mask(logits, np.where(LUNGS & (Y < 20), -850, 30))
    assert mask[LUNGS & (Y > 20)].mean() > 0.99
    assert np.array_equal(mask[Y < 0], logits[Y < 0] > 0)


def test_small_components_are_removed():
    logits = np.where(LUNGS | build_ellipsoid((-130, 0, 0), (15, 15, 15)), 3, -3)
    assert np.array_equal(refine_mask(logits, np.full(LUNGS.shape, -850)), LUNGS)
