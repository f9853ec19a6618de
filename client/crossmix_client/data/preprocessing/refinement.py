"""Threshold-based corrections to the lung network's logits. Each function changes `logits` in place."""

import numpy as np
from scipy import ndimage

from crossmix_client.data.preprocessing.body import BOUNDARY_HU
from crossmix_client.data.preprocessing.morphology import Mask, Spacing, dilate_mask, erode_mask
from crossmix_client.data.preprocessing.resampling import Floats

MAX_LOGIT = 4.0
AIRLESS_HU = -100
HU_PER_LOGIT = 100
MIN_CONSOLIDATION_RADIUS_MM = 6.5
"""Vessels and the partial-volume rim are thinner than a ball of this radius."""

CONSOLIDATION_MARGIN_MM = 20.0
CONSOLIDATION_BIAS = 1.0
"""Added to the logits around a consolidation, where omitting disease costs more than including wall."""

MIN_COMPONENT_FRACTION = 0.05
"""Connected components smaller than this fraction of the largest are not lung."""


def refine_logits(logits: Floats, hu: Floats, spacing_mm: Spacing) -> None:
    """Apply every correction, and clip to ±`MAX_LOGIT`. `logits` and `hu` are on one grid."""
    _extend_consolidation(logits, hu, spacing_mm)
    _remove_partial_volume_rim(logits, hu)
    _remove_small_components(logits)
    logits.clip(-MAX_LOGIT, MAX_LOGIT, out=logits)


def _extend_consolidation(logits: Floats, hu: Floats, spacing_mm: Spacing) -> None:
    airless = hu > AIRLESS_HU
    # The spacing is capped so that the erosion reaches the adjacent slices of a thick-slice scan.
    kernel_spacing_mm = np.minimum(spacing_mm, MIN_CONSOLIDATION_RADIUS_MM)
    cores = erode_mask(airless & (logits > 0), MIN_CONSOLIDATION_RADIUS_MM, kernel_spacing_mm)
    if cores.any():
        logits[dilate_mask(cores, CONSOLIDATION_MARGIN_MM, spacing_mm)] += CONSOLIDATION_BIAS


def _remove_partial_volume_rim(logits: Floats, hu: Floats) -> None:
    """Put the outline of aerated lung at `BOUNDARY_HU`, where a scanner's blur does not move it."""
    lungs, is_dense = logits > 0, hu > BOUNDARY_HU
    rim = (
        lungs & is_dense & (hu < AIRLESS_HU) & _dilate_by_voxel(~lungs) & _dilate_by_voxel(lungs & ~is_dense)
    )
    logits[rim] = (BOUNDARY_HU - hu[rim]) / HU_PER_LOGIT


def _dilate_by_voxel(mask: Mask) -> Mask:
    return dilate_mask(mask, 1, np.ones(3))


def _remove_small_components(logits: Floats) -> None:
    lungs = logits > 0
    labels = ndimage.label(lungs)[0][lungs]
    sizes = np.bincount(labels, minlength=1)
    logits[lungs] = np.where(sizes[labels] < MIN_COMPONENT_FRACTION * sizes.max(), -MAX_LOGIT, logits[lungs])
