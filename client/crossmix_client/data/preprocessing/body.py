"""Segmentation of the patient's body in an upright CT volume."""

import cv2
import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.preprocessing.morphology import Mask, Spacing, find_contours, find_hull_edges

BOUNDARY_HU = -400
"""The midpoint between lung and soft tissue. A scanner's blur does not move the contour at this level."""

TABLE_MM = 12.0
"""Table shells, cables and blankets are thinner than this."""


def find_body(hu: NDArray[np.float32], spacing_mm: Spacing) -> Mask:
    """Return the largest solid region of each slice of `hu`, [z, y, x], with its holes filled."""
    kernel = np.ones(2 * np.rint(TABLE_MM / 2 / spacing_mm[1:] - 0.25).astype(int).clip(0) + 1, np.uint8)
    body = np.zeros(hu.shape, np.uint8)
    for tissue, plane in zip(hu > BOUNDARY_HU, body, strict=True):
        if not (regions := find_contours(tissue)):
            continue
        trunk = max(regions, key=cv2.contourArea)
        cv2.drawContours(plane, [trunk], 0, 1, cv2.FILLED)
        # A lung that the field of view cuts is open to the air around the patient, so close the cut.
        edges = find_hull_edges([trunk])
        if len(cuts := edges[_is_at_field_edge(edges, plane.shape).all(axis=1)]):
            cv2.polylines(plane, list(cuts), False, 1)
            cv2.drawContours(plane, find_contours(plane.view(bool)), -1, 1, cv2.FILLED)
        regions = find_contours(cv2.morphologyEx(plane, cv2.MORPH_OPEN, kernel).view(bool))
        plane[:] = 0
        if regions:
            cv2.drawContours(plane, [max(regions, key=cv2.contourArea)], 0, 1, cv2.FILLED)
    return body.view(bool)


def _is_at_field_edge(points: NDArray[np.int32], shape: tuple[int, ...]) -> Mask:
    """Return whether each point lies on the image border or on the reconstruction circle."""
    half = (np.array(shape[::-1]) - 1) / 2
    offsets = np.abs(points - half)
    on_circle = np.abs(np.hypot(offsets[..., 0], offsets[..., 1]) - half.max()) < 2
    return on_circle | (offsets >= half).any(axis=-1)
