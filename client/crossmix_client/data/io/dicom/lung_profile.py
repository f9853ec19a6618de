"""Estimating how much of the lungs a stack of slices shows, from a few decoded slices."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.io.dicom.headers import Slice
from crossmix_client.data.io.dicom.pixels import PixelReader
from crossmix_client.data.slice_checks import is_sliding_projection
from crossmix_client.data.volume import check_size

SAMPLE_STEP_MM = 80
MIN_SAMPLES, MAX_SAMPLES = 5, 12
COARSE_SIDE = 128
LUNG_HU = (-960, -300)
"""Gas in the bowel and the air around the patient are darker."""

MIN_LUNG_FRACTION = 0.15
"""Of the body's area, in the slice with the most lung."""

MAX_END_FRACTION = 0.25
"""Whole lungs have at most this fraction of their largest area in the first and last slices."""

MAX_CUT_FRACTION = 0.15
"""At most this fraction of whole lungs is open to the edge of the field of view."""

SIMILAR_VOLUME = 0.75
"""Estimates from so few slices that are within this ratio count as equal."""

MAX_CANDIDATES = 8

Candidate = TypeVar("Candidate")


class LungProfile(NamedTuple):
    volume_ml: float
    is_whole: bool
    is_projection: bool = False


def select_sample_indices(heights_mm: Sequence[float]) -> list[int]:
    """Return evenly spaced slices in order of height, and last the neighbour of the middle one."""
    heights, first_indices = np.unique(np.round(heights_mm, 2), return_index=True)
    count = int(np.clip((heights[-1] - heights[0]) / SAMPLE_STEP_MM + 1.5, MIN_SAMPLES, MAX_SAMPLES))
    targets_mm = np.linspace(heights[0], heights[-1], count)
    ranks = np.unique(np.abs(heights - targets_mm[:, None]).argmin(axis=1))
    return first_indices[[*ranks, max(ranks[len(ranks) // 2] - 1, 0)]].tolist()


def measure_lung_profile(samples: Sequence[Slice]) -> LungProfile:
    """Decode and measure the slices that `select_sample_indices` chose, which must have a geometry."""
    *images, neighbour = samples
    geometry, reader = neighbour.geometry, PixelReader()
    assert geometry
    check_size((geometry.rows, geometry.columns))
    planes = [reader.read(image)[0] for image in images]
    heights_mm = [geometry.get_height_mm(image.position_mm) for image in images]
    step_mm = abs(heights_mm[len(images) // 2] - geometry.get_height_mm(neighbour.position_mm))
    is_overlapping = neighbour.get_number("SliceThickness", np.inf) > 1.2 * step_mm
    if is_overlapping and is_sliding_projection(planes[len(planes) // 2], reader.read(neighbour)[0]):
        return LungProfile(0, is_whole=False, is_projection=True)
    lung, cut_lung, body = np.array([_measure_areas(plane) for plane in planes]).T
    if (lung / body).max() < MIN_LUNG_FRACTION:
        return LungProfile(0, is_whole=False)
    field_mm2 = geometry.rows * geometry.columns * np.prod(geometry.spacing_mm)
    total = lung + cut_lung
    is_whole = (
        max(total[0], total[-1]) <= MAX_END_FRACTION * total.max()
        and cut_lung.sum() <= MAX_CUT_FRACTION * total.sum()
    )
    return LungProfile(float(np.trapezoid(total, heights_mm) * field_mm2 / 1000), bool(is_whole))


def choose_by_content(
    candidates: Iterable[Candidate], get_profile: Callable[[Candidate], LungProfile]
) -> Candidate:
    """Return the first candidate with whole lungs or, failing that, the first with about the most lung.

    Args:
        candidates: In order of preference. Those after the first with whole lungs are not measured.
    """
    measured: list[tuple[Candidate, LungProfile]] = []
    for candidate in itertools.islice(candidates, MAX_CANDIDATES):
        measured.append((candidate, profile := get_profile(candidate)))
        if profile.is_whole and all(profile.volume_ml >= other.volume_ml / 2 for _, other in measured):
            return candidate
    measured = [item for item in measured if not item[1].is_projection] or measured
    min_volume_ml = SIMILAR_VOLUME * max(profile.volume_ml for _, profile in measured)
    return next(candidate for candidate, profile in measured if profile.volume_ml >= min_volume_ml)


def _measure_areas(plane: NDArray[np.int16]) -> tuple[float, float, float]:
    """Return the fractions of the image that are enclosed lung, lung open to the outside, and body."""
    coarse = cv2.resize(plane, (COARSE_SIDE, COARSE_SIDE), interpolation=cv2.INTER_AREA)
    tissue = (coarse > LUNG_HU[1]).view(np.uint8)
    contours = cv2.findContours(tissue, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if not contours:
        return 0, 0, 1
    trunk, body, hull = max(contours, key=cv2.contourArea), np.zeros_like(tissue), np.zeros_like(tissue)
    cv2.drawContours(body, [trunk], 0, 1, cv2.FILLED)
    cv2.fillConvexPoly(hull, cv2.convexHull(trunk), 1)
    # The opening removes the partial-volume rims of the skin and of gas.
    aerated = (coarse > LUNG_HU[0]) & (1 - tissue) & hull
    lung = cv2.morphologyEx(aerated, cv2.MORPH_OPEN, np.ones((3, 3))).astype(np.uint8)
    return float((lung & body).mean()), float((lung > body).mean()), float(body.mean())
