import numpy as np
from scipy import ndimage

from crossmix_client.data.preprocessing.morphology import dilate_mask
from support.diseased_chest import SPACING_MM


def test_dilation_is_by_a_ball():
    mask = np.random.default_rng(0).random((9, 14, 11)) < 0.005
    distance_mm = ndimage.distance_transform_edt(~mask, SPACING_MM)
    assert np.array_equal(dilate_mask(mask, 7.5, SPACING_MM), distance_mm <= 7.5)
