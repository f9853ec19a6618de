"""The region of a volume that the input grid covers."""

from collections.abc import Sequence

import numpy as np

from crossmix_client.data.preprocessing.morphology import Mask, Spacing
from crossmix_client.data.preprocessing.resampling import Box
from crossmix_client.data.preprocessing.segmentation import MASK_STEP_MM, compute_coarse_grid
from crossmix_client.data.volume import ScanRejectedError, Volume
from crossmix_common.core.rejections import RejectionReason

MARGIN_MM = 10.0
TAIL_FRACTION = 0.002
"""The fraction of a mask at each end that its bounding box ignores, because blur moves thin tips."""


def find_body_box(volume: Volume) -> Box:
    """Return the bounding box of the body in an upright `volume`, without the table and the air around it."""
    _, body, spacing_mm = compute_coarse_grid(volume, MASK_STEP_MM)
    if not body.any():
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            'No body was found in it to crop to. Export the whole image, or set preparation.crop = "scan".',
        )
    return find_bounding_box(body, spacing_mm)


def resize_box(box: Box, volume: Volume, shape: Sequence[int], spacing_mm: Sequence[float]) -> Box:
    """Return the box of `shape` voxels of `spacing_mm` around the centre of `box`. It may exceed `volume`."""
    half_sizes = np.multiply(shape, spacing_mm) / (volume.spacing_mm * volume.hu.shape) / 2
    return box.mean(axis=1, keepdims=True) + np.outer(half_sizes, [-1, 1])


def find_outside_voxels(box: Box, shape: Sequence[int]) -> Mask:
    """Return which voxels of a grid of `shape` over `box` have their centres outside the volume."""
    centres = (
        start + (np.arange(count) + 0.5) / count * (end - start)
        for (start, end), count in zip(box, shape, strict=True)
    )
    z, y, x = (np.abs(axis - 0.5) > 0.5 for axis in centres)
    return z[:, None, None] | y[:, None] | x


def find_bounding_box(mask: Mask, spacing_mm: Spacing) -> Box:
    """Return the box around a non-empty `mask`, with `MARGIN_MM` where the volume has room."""
    box = []
    for other_axes, step_mm in zip(((1, 2), (0, 2), (0, 1)), spacing_mm, strict=True):
        cumulative_counts = np.append(0, mask.sum(axis=other_axes).cumsum())
        ends = np.interp(
            [TAIL_FRACTION, 1 - TAIL_FRACTION],
            cumulative_counts / cumulative_counts[-1],
            np.arange(len(cumulative_counts)),
        )
        box.append((ends + np.array([-MARGIN_MM, MARGIN_MM]) / step_mm) / (len(cumulative_counts) - 1))
    return np.clip(box, 0, 1)
