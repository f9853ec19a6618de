"""A baseline that needs no training: the fraction of the lung that is denser than normal."""

import numpy as np
from numpy.typing import NDArray

from crossmix_common.core.arrays import Floats

OPACITY_THRESHOLD_HU = -700


def compute_opacity_fraction(hu: NDArray[np.int16], mask: NDArray[np.uint8]) -> Floats:
    """Return the fraction of each lung above `OPACITY_THRESHOLD_HU`, for prepared [scan, z, y, x] arrays.

    Only voxels that are wholly lung count, since the others hold chest wall.
    """
    lung = mask == 255
    return (lung & (hu > OPACITY_THRESHOLD_HU)).sum((1, 2, 3)) / lung.sum((1, 2, 3)).clip(min=1)
