"""Detecting projections and interleaved acquisitions from the voxels of neighbouring slices."""

import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.volume import ScanRejectedError, sample_planes
from crossmix_common.core.rejections import RejectionReason

MIN_BODY_HU = -950
MIN_TEXTURED_PIXELS = 500
REPEATED_FRACTIONS = (0.25, 0.9)
"""Overlapping slabs often have the same maximum. A higher fraction is a repeated slice."""

INTERLEAVING_WINDOW = 6
MAX_INTERLEAVING_PERIOD = 4
MIN_DIFFERENCE_RATIO = 0.8
"""In CT, slices further apart differ more than neighbours do: the ratio is 1 or above."""


def check_slices(hu: NDArray[np.int16]) -> None:
    """Reject a sliding projection, or a volume whose slices alternate between two acquisitions."""
    indices = [len(hu) * quarter // 4 for quarter in (1, 2, 3)] if len(hu) > 4 else []
    if indices and all(is_sliding_projection(hu[index], hu[index + 1]) for index in indices):
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            "Its neighbouring slices share their values, as in a maximum intensity projection. "
            "Export the original axial series.",
        )
    if (index := _find_interleaving(hu)) is not None:
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            f"From about slice {index + 1} of {len(hu)}, its slices alternate between two acquisitions. "
            "Export each acquisition as a series of its own.",
        )


def is_sliding_projection(plane: NDArray[np.int16], next_plane: NDArray[np.int16]) -> bool:
    """Whether far more noisy pixels are exactly equal in two neighbouring slices than chance explains."""
    rows = slice(None, None, max(1, len(plane) // 32))
    values, next_values = plane[rows].astype(np.int32), next_plane[rows]
    is_body = values[:, 1:-1] > MIN_BODY_HU
    changes = np.diff(values) != 0
    is_textured = is_body & changes[:, 1:] & changes[:, :-1]
    if is_textured.sum() < max(MIN_TEXTURED_PIXELS, is_body.sum() / 3):
        return False
    counts = np.bincount(np.abs(values - next_values)[:, 1:-1][is_textured], minlength=2)
    low, high = REPEATED_FRACTIONS
    return bool(low < counts[0] / counts.sum() < high and counts[0] > 2 * counts[1:].max())


def _find_interleaving(hu: NDArray[np.int16]) -> int | None:
    """Return the first slice from which slices resemble a later one more than their neighbour."""
    if len(hu) < INTERLEAVING_WINDOW + MAX_INTERLEAVING_PERIOD:
        return None
    planes = sample_planes(hu).reshape(len(hu), -1).astype(np.float32)
    if planes.shape[1] < MIN_TEXTURED_PIXELS:
        return None
    adjacent, *distant = (
        np.abs(planes[period:] - planes[:-period]).mean(axis=1)[: len(hu) - MAX_INTERLEAVING_PERIOD]
        for period in range(1, MAX_INTERLEAVING_PERIOD + 1)
    )
    # Medians, so that one abrupt change of anatomy does not count.
    adjacent_medians, *distant_medians = (
        np.median(np.lib.stride_tricks.sliding_window_view(differences, INTERLEAVING_WINDOW), axis=1)
        for differences in (adjacent, *distant)
    )
    indices = np.flatnonzero(np.min(distant_medians, axis=0) < MIN_DIFFERENCE_RATIO * adjacent_medians)
    return int(indices[0]) if len(indices) else None
