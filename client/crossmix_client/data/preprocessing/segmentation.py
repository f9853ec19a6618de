"""Segmentation of the body and the lungs on a coarse grid, for every `mask_version`."""

from dataclasses import dataclass

import numpy as np

from crossmix_client.data.preprocessing.body import find_body
from crossmix_client.data.preprocessing.lung_network import SIZE_MULTIPLE, load_lung_network
from crossmix_client.data.preprocessing.morphology import Mask, Spacing, find_bounds
from crossmix_client.data.preprocessing.refinement import MAX_LOGIT, refine_logits
from crossmix_client.data.preprocessing.resampling import (
    Floats,
    compute_resampled_affine,
    linear_kernel,
    resample_volume,
)
from crossmix_client.data.preprocessing.rule_based import GROUND_GLASS_HU, check_lung_volume, find_lungs
from crossmix_client.data.preprocessing.supplied_masks import read_supplied_mask
from crossmix_client.data.volume import Volume

LATEST_MASK_VERSION = 3
MASK_STEP_MM = 3.0
"""Masks are computed on voxels of this size, which average away the kernel and the noise."""

MAX_MASK_SIDE = 256
ADULT_BODY_SIZE_MM = 230.0
"""The square root of a slim adult's axial cross-section. A smaller body is magnified to this size."""

MIN_BODY_SCALE = 0.25
FINE_GRID_BODY_SCALE = 0.8
"""Below this body scale, `MASK_STEP_MM` is scaled too."""

MAX_NETWORK_SHAPE = (384, 160, 160)
MAX_SHRINKAGE = 1.08
"""The network's input is shrunk by up to this factor along an axis if that avoids padding it."""


@dataclass(frozen=True)
class LungSegmentation:
    """Arrays on one [z, y, x] grid that spans the whole upright volume."""

    logits: Floats
    """Positive in the lungs, and within ±`MAX_LOGIT`. Interpolation gives the outline on a finer grid."""

    body: Mask
    spacing_mm: Spacing
    body_scale: float = 1.0
    """The patient's linear size relative to an adult's, at most 1."""

    @property
    def lungs(self) -> Mask:
        return self.logits > 0


def segment_lungs(volume: Volume, mask_version: int) -> LungSegmentation:
    """Segment the lungs, or raise `ScanRejectedError` if there are none or a supplied mask does not fit.

    Args:
        volume: The result of `reorient_volume`. Under version 3, its `mask_files` replace the computed mask.
        mask_version: Versions 1 and 2 are rule-based. Version 3 uses the U-Net.
    """
    hu, body, spacing_mm = compute_coarse_grid(volume, MASK_STEP_MM)
    if mask_version < LATEST_MASK_VERSION:
        return LungSegmentation(_to_logits(find_lungs(hu, body, spacing_mm, mask_version)), body, spacing_mm)
    body_scale = _estimate_body_scale(body, spacing_mm)
    if body_scale < FINE_GRID_BODY_SCALE:
        hu, body, spacing_mm = compute_coarse_grid(volume, MASK_STEP_MM * body_scale)
    adult_spacing_mm = spacing_mm / body_scale
    logits = _predict_logits(hu, body, adult_spacing_mm)
    if volume.mask_files:
        affine = compute_resampled_affine(volume, hu.shape)
        logits = _to_logits(read_supplied_mask(volume.mask_files, affine, hu, logits > 0, adult_spacing_mm))
    lungs = logits > 0
    check_lung_volume(lungs & (hu < GROUND_GLASS_HU), adult_spacing_mm)
    return LungSegmentation(logits, body | lungs, spacing_mm, body_scale)


def compute_coarse_grid(volume: Volume, step_mm: float) -> tuple[Floats, Mask, Spacing]:
    """Return HU, the body and the spacing, on voxels of about `step_mm` and no finer than the volume's."""
    extent_mm = volume.spacing_mm * volume.hu.shape
    shape = np.rint(extent_mm / step_mm).astype(int).clip(1, volume.hu.shape).clip(1, MAX_MASK_SIDE)
    hu, spacing_mm = resample_volume(volume.hu, shape.tolist()), extent_mm / shape
    return hu, find_body(hu, spacing_mm), spacing_mm


def _to_logits(lungs: Mask) -> Floats:
    return np.where(lungs, np.float32(MAX_LOGIT), np.float32(-MAX_LOGIT))


def _estimate_body_scale(body: Mask, spacing_mm: Spacing) -> float:
    """Use the upper quartile of the cross-sections, which the neck and the ends of the scan do not affect."""
    areas_mm2 = np.count_nonzero(body, axis=(1, 2)) * spacing_mm[1:].prod()
    if not areas_mm2.any():
        return 1.0
    size_mm = np.sqrt(np.percentile(areas_mm2[areas_mm2 > 0], 75))
    return float(np.clip(size_mm / ADULT_BODY_SIZE_MM, MIN_BODY_SCALE, 1))


def _predict_logits(hu: Floats, body: Mask, spacing_mm: Spacing) -> Floats:
    logits = np.full(hu.shape, -MAX_LOGIT, np.float32)
    if not body.any():
        return logits
    network = load_lung_network()
    box = (slice(None), *(slice(max(span.start - 2, 0), span.stop + 2) for span in find_bounds(body)[1:]))
    cropped = hu[box]
    exact_shape = cropped.shape * spacing_mm / network.spacing_mm
    unpadded_shape = exact_shape // SIZE_MULTIPLE * SIZE_MULTIPLE
    shape = np.where(
        exact_shape < MAX_SHRINKAGE * unpadded_shape, unpadded_shape, 2 * np.rint(exact_shape / 2)
    )
    network_input = resample_volume(cropped, shape.astype(int).clip(2, MAX_NETWORK_SHAPE).tolist())
    offset, hu_gain = (
        resample_volume(coefficient, cropped.shape, kernel=linear_kernel)
        for coefficient in network.predict_coefficients(network_input)
    )
    logits[box] = network.compute_logits(offset, hu_gain, cropped)
    refine_logits(logits[box], cropped, spacing_mm)
    return logits
