"""The rule-based lung masks, `mask_version` 1 and 2. Stored models need their output to stay identical."""

import itertools
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from crossmix_client.data.preprocessing.body import BOUNDARY_HU
from crossmix_client.data.preprocessing.morphology import (
    Mask,
    Spacing,
    close_mask,
    dilate_mask,
    erode_mask,
    find_bounds,
    find_contours,
    find_hull_edges,
)
from crossmix_client.data.volume import ScanRejectedError
from crossmix_common.core.rejections import RejectionReason

DENSE_GLASS_HU = -450
GROUND_GLASS_HU = -200
BLUR_MM = 6.0
"""The maximum width of the partial-volume rim. Inside it, every voxel up to `GROUND_GLASS_HU` is lung."""

BONE_HU = 200
MIN_LUNGS_ML = 200
MIN_INFANT_LUNGS_ML = 80
AIRWAY_MM2 = 800
MIDLINE_MM = 30
MEDIASTINUM_MM = 20
DIAPHRAGM_MM = 4.0
DARK_HU = -700
GAS_HU = -900
DEPENDENT_MM = 40
RIB_SPACE_MM = 12
RIB_RUN_MM = 20
"""HU are averaged over this length of a row, so that noise and kernel overshoot are not classed as bone."""

VESSEL_RADIUS_MM = 6.0
OPACITY_RADIUS_MM = 30.0
"""Concavities of a smaller radius are vessels or opacities. The heart and the diaphragm have a larger one."""


def find_lungs(hu: NDArray[np.float32], body: Mask, spacing_mm: Spacing, version: int) -> Mask:
    """Return the aerated lungs within `body`, with their vessels, ground glass and small consolidations."""
    lungs = np.zeros_like(body)
    if body.any():
        box = find_bounds(body)
        lungs[box] = _segment_lungs(hu[box], body[box], spacing_mm, version)
    check_lung_volume(lungs, spacing_mm, "For an infant, use preparation.mask_version = 3.")
    return lungs


def check_lung_volume(lungs: Mask, spacing_mm: Spacing, remedy: str = "") -> None:
    """Raise `ScanRejectedError` if `lungs` is smaller than `MIN_LUNGS_ML`.

    Args:
        remedy: For small lungs. Without it, they are reported as no lungs.
    """
    volume_ml = lungs.sum() * spacing_mm.prod() / 1000
    if volume_ml >= MIN_LUNGS_ML:
        return
    message = "No lungs were found in it. Export the chest series, or use a study without the lung mask."
    if remedy and volume_ml >= MIN_INFANT_LUNGS_ML:
        message = f"Its lungs hold {volume_ml:.0f} ml, below the size limit of {MIN_LUNGS_ML} ml. {remedy}"
    raise ScanRejectedError(RejectionReason.NO_LUNGS, message)


def _segment_lungs(hu: NDArray[np.float32], body: Mask, spacing_mm: Spacing, version: int) -> Mask:
    kernel_spacing_mm, below_tissue = np.minimum(spacing_mm, BLUR_MM), hu < GROUND_GLASS_HU
    if version > 1:  # in the end slices, partial volume at a lung's apex or base resembles ground glass
        below_tissue[[0, -1]] = False
    ground_glass = erode_mask(below_tissue, BLUR_MM, kernel_spacing_mm)
    # A patch of dense ground glass is too thick to be partial volume, so it is extended to the pleura.
    if (patches := erode_mask(below_tissue & (hu > DENSE_GLASS_HU), BLUR_MM, kernel_spacing_mm)).any():
        ground_glass |= dilate_mask(patches, 1.5 * BLUR_MM, kernel_spacing_mm) & below_tissue
    aerated = _remove_gut(((hu < BOUNDARY_HU) | ground_glass) & body, hu, spacing_mm)
    midline = _find_midline(aerated, body, spacing_mm)
    _drop_airways(aerated, midline, spacing_mm)
    if aerated.sum() * spacing_mm.prod() < 1000 * MIN_LUNGS_ML:
        return aerated
    lungs = close_mask(aerated, VESSEL_RADIUS_MM, spacing_mm)
    middle_row, margin = (
        np.flatnonzero(aerated.any(axis=(0, 2)))[[0, -1]].mean(),
        round(MEDIASTINUM_MM / spacing_mm[2]),
    )
    # Close each side separately, without the medial parts that surround the heart and the great vessels.
    for start, stop in ((0, max(midline - margin, 0)), (midline + margin + 1, None)):
        side = np.s_[..., start:stop]
        lung = aerated[side].copy()
        if lung.any():
            lung |= _find_lateral_consolidation(lung, np.array([midline - start, middle_row])) & (
                hu[side] < BONE_HU
            )
            lung |= _find_dependent_consolidation(lung, hu[side], spacing_mm)
            lungs[side] |= close_mask(lung, OPACITY_RADIUS_MM, spacing_mm)
    return lungs


def _remove_gut(air: Mask, hu: NDArray[np.float32], spacing_mm: Spacing) -> Mask:
    """Return the largest air component and those at its level. Gas in the stomach and bowel lies lower.

    A thin diaphragm does not separate that gas from the lung at `BOUNDARY_HU`, so `DARK_HU` is applied first.
    """
    kernel_spacing_mm = np.minimum(spacing_mm, DIAPHRAGM_MM)
    labels, sizes, is_thoracic = _label_air_spaces(
        erode_mask(air & (hu < DARK_HU), DIAPHRAGM_MM, kernel_spacing_mm)
    )
    if (low := ~is_thoracic & (sizes > 0.002 * sizes.max())).any():
        gut = low & (2 * np.bincount(labels[hu < GAS_HU], minlength=len(sizes)) > sizes)
        air = air & ~dilate_mask(gut.take(labels), 2.5 * DIAPHRAGM_MM, spacing_mm)
    labels, sizes, is_thoracic = _label_air_spaces(air)
    return (is_thoracic & (sizes > 0.02 * sizes.max())).take(labels)


def _label_air_spaces(air: Mask) -> tuple[NDArray[np.int32], NDArray[np.int64], Mask]:
    """Return component labels, their sizes, and whether each extends well above the base of the largest."""
    labels, count = ndimage.label(air)
    by_slice = np.array(
        [np.bincount(plane[used], minlength=count + 1) for plane, used in zip(labels, air, strict=True)]
    )
    sizes = by_slice.sum(axis=0)
    largest = by_slice[:, sizes.argmax()].cumsum()
    return labels, sizes, by_slice[largest > 0.15 * largest[-1]].sum(axis=0) > 0.3 * sizes


def _find_midline(aerated: Mask, body: Mask, spacing_mm: Spacing) -> int:
    """Return the index of the central column that intersects the least lung."""
    columns = np.arange(body.shape[2])
    offsets_mm = np.abs(columns - np.average(columns, weights=body.sum(axis=(0, 1)) + 1e-9)) * spacing_mm[2]
    crossed = aerated.sum(axis=(0, 1)) + offsets_mm / MIDLINE_MM
    return int(np.where(offsets_mm <= MIDLINE_MM, crossed, np.inf).argmin())


def _drop_airways(aerated: Mask, midline: int, spacing_mm: Spacing) -> None:
    """Remove the trachea and main bronchi in place: small in-plane components near the midline."""
    for plane in aerated:
        for region in find_contours(plane):
            left, _, width, _ = cv2.boundingRect(region)
            central = abs(left + (width - 1) / 2 - midline) * spacing_mm[2] < MIDLINE_MM
            if central and cv2.contourArea(region) * spacing_mm[1:].prod() < AIRWAY_MM2:
                cv2.drawContours(plane.view(np.uint8), [region], 0, 0, cv2.FILLED)


def _find_lateral_consolidation(lung: Mask, center: NDArray[np.float64]) -> Mask:
    """Return the concavities in the lateral surface of `lung`, which is convex when healthy.

    A concavity that also opens towards `center` (x, y) may be the liver or the heart, so it is included only
    where there is lung below it.
    """
    # A blank row under each slice lets one call label the concavities of all slices.
    hulls = np.zeros((len(lung), lung.shape[1] + 1, lung.shape[2]), np.uint8)
    for index in np.flatnonzero(lung.any(axis=(1, 2))):
        edges = find_hull_edges(find_contours(lung[index]))
        along, inwards = edges[:, 1] - edges[:, 0], center - edges[:, 0]
        outer = along[:, 0] * inwards[:, 1] > along[:, 1] * inwards[:, 0]
        cv2.fillConvexPoly(hulls[index], np.ascontiguousarray(edges[:, 0]), 1)
        cv2.polylines(hulls[index], list(edges[outer]), False, 2)
        cv2.polylines(hulls[index], list(edges[~outer]), False, 3)
    hulls[:, :-1][lung] = 0
    count, labels = cv2.connectedComponents(hulls.reshape(-1, lung.shape[2]), connectivity=4)
    concavities = np.asarray(labels, np.int32).reshape(hulls.shape)
    opens_out, opens_in = (np.bincount(concavities[hulls == side], minlength=count) > 1 for side in (2, 3))
    beneath = lung.copy()
    for lower, upper in itertools.pairwise(beneath):
        upper |= lower
    concavities = concavities[:, :-1]
    return opens_out.take(concavities) & (beneath | ~opens_in.take(concavities))


def _find_dependent_consolidation(lung: Mask, hu: NDArray[np.float32], spacing_mm: Spacing) -> Mask:
    """Return the tissue between `lung` and a rib close behind it. Such consolidation leaves no concavity."""
    rows = np.arange(lung.shape[1], dtype=np.int16)[:, None]
    last_row = (lung * rows).max(axis=1, keepdims=True)
    behind = (rows > last_row) & (last_row > 0)
    run = np.ones((1, 2 * round(RIB_RUN_MM / 2 / spacing_mm[2]) + 1), np.uint8)
    across_spaces = np.ones((2 * round(RIB_SPACE_MM / spacing_mm[0]) + 1, 1), np.uint8)

    def find_first_bone(values: NDArray[Any]) -> NDArray[np.intp]:
        ribs = cv2.dilate((values > BONE_HU).view(np.uint8).reshape(len(lung), -1), across_spaces)
        return (behind & (ribs.reshape(lung.shape) > 0)).argmax(axis=1, keepdims=True)

    # The nearest bright voxel ends the search, but only a solid run of bone shows that ribs are there.
    solid = find_first_bone(cv2.blur(hu.reshape(-1, hu.shape[2]), run.shape[::-1]))
    near = (solid > last_row) & ((solid - last_row) * spacing_mm[1] <= DEPENDENT_MM)
    gap = near & behind & (rows < find_first_bone(hu) - round(BLUR_MM / spacing_mm[1]))
    wide = cv2.morphologyEx(gap.view(np.uint8).reshape(-1, lung.shape[2]), cv2.MORPH_OPEN, run)
    return wide.reshape(lung.shape) > 0
