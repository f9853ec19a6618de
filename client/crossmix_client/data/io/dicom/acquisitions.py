"""Choosing among the acquisitions of one series, so that slices of two breath-holds never alternate."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from crossmix_client.data.io.dicom.headers import Geometry, Slice
from crossmix_client.data.io.dicom.lung_profile import (
    LungProfile,
    choose_by_content,
    measure_lung_profile,
    select_sample_indices,
)

SAME_POSITION_MM = 0.01
MAX_STEP_MM = 30.0
MAX_PASSES = 8
"""More passes of single-slice acquisitions than this mean that the numbers are in no order."""


@dataclass(eq=False)
class _Pass:
    """Consecutive acquisitions that continue one another along the patient, as in step-and-shoot scanning."""

    slices: list[Slice]
    heights_mm: list[float]
    low_mm: float
    high_mm: float

    def get_overlap_mm(self, other: "_Pass") -> float:
        """Negative for a gap. A single slice inside the other pass counts by its distance from the end."""
        return min(self.high_mm - other.low_mm, other.high_mm - self.low_mm)

    def append_pass(self, other: "_Pass") -> None:
        self.slices += other.slices
        self.heights_mm += other.heights_mm
        self.low_mm, self.high_mm = min(self.low_mm, other.low_mm), max(self.high_mm, other.high_mm)

    @functools.cached_property
    def profile(self) -> LungProfile:
        return measure_lung_profile([self.slices[i] for i in select_sample_indices(self.heights_mm)])


def get_acquisition_key(image: Slice) -> tuple[float, int]:
    number = image.get_integer("FrameAcquisitionNumber") or image.get_number("AcquisitionNumber", 0)
    return number, image.get_integer("TemporalPositionIndex")


def select_acquisitions(slices: list[Slice], geometry: Geometry) -> list[Slice]:
    """Keep the pass that shows the lungs best, by preference the longest and then the first.

    If it does not show them whole, the passes that mostly lie beyond it add their slices beyond it.
    """
    passes = _group_passes(slices, geometry)
    is_unordered = len(passes) > MAX_PASSES and len(set(map(get_acquisition_key, slices))) == len(slices)
    if len(passes) == 1 or is_unordered:
        return sorted(slices, key=get_acquisition_key)
    passes.sort(key=lambda candidate: round(candidate.low_mm - candidate.high_mm))
    selected = choose_by_content(passes, lambda candidate: candidate.profile)
    if selected.profile.is_whole:
        return selected.slices
    for other in passes:
        if other is not selected and selected.get_overlap_mm(other) <= (other.high_mm - other.low_mm) / 2:
            low_mm, high_mm = selected.low_mm - SAME_POSITION_MM, selected.high_mm + SAME_POSITION_MM
            other.slices = [
                image
                for image, height_mm in zip(other.slices, other.heights_mm, strict=True)
                if not low_mm <= height_mm <= high_mm
            ]
            selected.append_pass(other)
    return selected.slices


def _group_passes(slices: list[Slice], geometry: Geometry) -> list[_Pass]:
    acquisitions = defaultdict(list)
    for image in slices:
        acquisitions[get_acquisition_key(image)].append(image)
    passes: list[_Pass] = []
    for _, images in sorted(acquisitions.items()):
        heights_mm = [geometry.get_height_mm(image.position_mm) for image in images]
        acquisition = _Pass(images, heights_mm, min(heights_mm), max(heights_mm))
        if passes and -MAX_STEP_MM <= passes[-1].get_overlap_mm(acquisition) <= SAME_POSITION_MM:
            passes[-1].append_pass(acquisition)
        else:
            passes.append(acquisition)
    return passes
