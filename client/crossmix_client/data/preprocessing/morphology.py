"""Binary morphology on a [z, y, x] grid. Radii and voxel spacings are in mm."""

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Spacing = NDArray[np.float64]

_RADIUS_SQUARED = 126  # two squared distances then add up within a byte


def dilate_mask(mask: Mask, radius_mm: float, spacing_mm: Spacing) -> Mask:
    """Dilate by a ball of `radius_mm`, with a truncated distance transform that is faster than SciPy's."""
    distance = (~mask).view(np.uint8) * np.uint8(_RADIUS_SQUARED + 1)
    for step_mm in spacing_mm[::-1]:
        # Each axis in turn is transposed to the front, where shifts are fastest.
        *other_sizes, last = distance.shape
        before = (
            cv2.transpose(distance.reshape(-1, last)).astype(np.uint8, copy=False).reshape(last, *other_sizes)
        )
        after = before.copy()
        for shift in range(1, min(int(radius_mm / step_mm) + 1, len(before))):
            shifted = before + np.uint8(round(_RADIUS_SQUARED * (shift * step_mm / radius_mm) ** 2))
            np.minimum(after[shift:], shifted[:-shift], out=after[shift:])
            np.minimum(after[:-shift], shifted[shift:], out=after[:-shift])
        distance = after
    return distance <= _RADIUS_SQUARED


def erode_mask(mask: Mask, radius_mm: float, spacing_mm: Spacing) -> Mask:
    """Erode by a ball of `radius_mm`. Voxels outside the grid are foreground."""
    return ~dilate_mask(~mask, radius_mm, spacing_mm)


def close_mask(mask: Mask, radius_mm: float, spacing_mm: Spacing) -> Mask:
    """Return the morphological closing by a ball of `radius_mm`. Voxels outside the grid are background."""
    result = mask.copy()
    if mask.any():
        box = find_bounds(mask)
        margins = (radius_mm / spacing_mm).astype(int) + 1
        padded = np.pad(mask[box], [(margin, margin) for margin in margins])
        padded = erode_mask(dilate_mask(padded, radius_mm, spacing_mm), radius_mm, spacing_mm)
        result[box] = padded[tuple(slice(margin, -margin) for margin in margins)]
    return result


def find_bounds(mask: Mask) -> tuple[slice, ...]:
    """Return the bounding box of `mask`, which must not be empty."""
    used = (np.flatnonzero(mask.any(axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(indices[0], indices[-1] + 1) for indices in used)


def find_contours(plane: Mask) -> list[NDArray[np.int32]]:
    """Return the outer contour of each region of one slice."""
    contours, _ = cv2.findContours(plane.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [np.asarray(contour, np.int32) for contour in contours]


def find_hull_edges(contours: list[NDArray[np.int32]]) -> NDArray[np.int32]:
    """Return the edges of the convex hull, as [edge, end, (x, y)], turning from the x to the y axis."""
    corners = np.asarray(cv2.convexHull(np.concatenate(contours)), np.int32)
    return np.concatenate([corners, np.concatenate([corners[1:], corners[:1]])], axis=1)
