"""Stacking slices by their position in the patient. File names and instance numbers are ignored."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.io.dicom.acquisitions import (
    MAX_STEP_MM,
    SAME_POSITION_MM,
    get_acquisition_key,
    select_acquisitions,
)
from crossmix_client.data.io.dicom.headers import Geometry, Slice, read_slices
from crossmix_client.data.io.dicom.pixels import PixelReader
from crossmix_client.data.parallel import map_parallel
from crossmix_client.data.volume import (
    LPS,
    ScanRejectedError,
    Volume,
    check_affine,
    check_hounsfield,
    check_size,
)
from crossmix_common.core.rejections import RejectionReason

EVEN_STEP_TOLERANCE = 0.05
"""Slices within this fraction of a step of an even grid are on it: scanners round their positions."""

MAX_OFF_LINE_MM = 0.5
GAP_STEPS = 2.5
"""One missing slice makes a step of two, and is interpolated. Two make a gap, unless they are very thin."""

MIN_GAP_MM = 3.0
SLICES_PER_TASK = 8

Distances = NDArray[np.float64]


def read_series(files: Iterable[Path], geometry: Geometry) -> Volume:
    """Assemble the slices in `files` that have this geometry."""
    slices = [
        s for file in files for s in read_slices(file) if (other := s.geometry) and other.is_close(geometry)
    ]
    _check_rescaling(slices)
    positions = _group_by_position(select_acquisitions(slices, geometry), geometry)
    if len(positions) == 1:  # positions may have been blanked, so these must all be copies
        positions = [slices]
    positions_mm = np.array([copies[0].position_mm for copies in positions])
    heights_mm = (positions_mm - positions_mm[0]) @ geometry.normal
    _check_gaps(heights_mm, [copies[0].get_number("SliceThickness", 0) for copies in positions])
    sources = _build_even_grid(heights_mm)
    shape = (len(sources), geometry.rows, geometry.columns)
    check_size(shape)

    affine = np.eye(4)
    affine[:3, :2] = np.reshape(geometry.orientation, (2, 3)).T * geometry.spacing_mm[::-1]
    affine[:3, 3] = positions_mm[0]
    if len(positions) == 1:
        affine[:3, 2] = np.multiply(geometry.normal, abs(slices[0].get_number("SliceThickness", 1)) or 1)
    else:
        # With gantry tilt this is not the slices' normal, and the affine is sheared.
        travel_mm = positions_mm[-1] - positions_mm[0]
        affine[:3, 2] = travel_mm / (len(sources) - 1)
        expected_mm = positions_mm[0] + np.outer(heights_mm / heights_mm[-1], travel_mm)
        if np.abs(positions_mm - expected_mm).max() > MAX_OFF_LINE_MM:
            raise ScanRejectedError(
                RejectionReason.GEOMETRY,
                "Its slices do not lie along one line. Export the original axial series.",
            )
    check_affine(affine, shape)
    return Volume(_read_planes(shape, positions, sources), LPS @ affine)


def _check_rescaling(slices: list[Slice]) -> None:
    """One slice that has lost its intercept would be 1,024 HU off, and the others would hide it."""
    for keyword in ("RescaleSlope", "RescaleIntercept"):
        invalid = [image for image in slices if not image.get_numbers(keyword)]
        if invalid and any(image.get_text(keyword) for image in slices):
            raise ScanRejectedError(
                RejectionReason.NOT_HU,
                f"{invalid[0].file.path.name} has no valid {keyword}. Export the series again.",
            )


def _group_by_position(slices: list[Slice], geometry: Geometry) -> list[list[Slice]]:
    """In order along the normal, each slice with the copies that should equal it."""
    positions: list[list[Slice]] = []
    previous_mm = -np.inf
    for height_mm, index in sorted(
        (geometry.get_height_mm(image.position_mm), n) for n, image in enumerate(slices)
    ):
        if height_mm - previous_mm > SAME_POSITION_MM:
            positions.append([])
        if not positions[-1] or get_acquisition_key(slices[index]) == get_acquisition_key(positions[-1][0]):
            positions[-1].append(slices[index])
        previous_mm = height_mm
    return positions


def _check_gaps(heights_mm: Distances, thicknesses_mm: list[float]) -> None:
    steps_mm = np.diff(heights_mm)
    if not len(steps_mm):
        return
    for index in np.flatnonzero(steps_mm > min(max(MIN_GAP_MM, GAP_STEPS * steps_mm.min()), MAX_STEP_MM)):
        # Each side apart, because a scanner may change its step halfway.
        sides = (steps_mm[max(index - 5, 0) : index], steps_mm[index + 1 : index + 6])
        typical_mm = max((np.sort(side)[(len(side) - 1) // 2] for side in sides if len(side)), default=np.inf)
        covered_mm = (1 + EVEN_STEP_TOLERANCE) * sum(thicknesses_mm[index : index + 2]) / 2
        if steps_mm[index] > min(max(GAP_STEPS * typical_mm, covered_mm), MAX_STEP_MM):
            raise ScanRejectedError(
                RejectionReason.GAP,
                f"It has a gap of {steps_mm[index]:.1f} mm after slice {index + 1} of {len(heights_mm)}, "
                "so slices are missing. Export the whole series again.",
            )


def _build_even_grid(heights_mm: Distances) -> Distances:
    """For each slice of an evenly spaced volume, the fractional index of its source."""
    indices = np.arange(len(heights_mm), dtype=float)
    if len(indices) < 3:
        return indices
    even_mm, step_mm = np.linspace(0, heights_mm[-1], len(indices), retstep=True)
    if np.abs(heights_mm - even_mm).max() <= EVEN_STEP_TOLERANCE * step_mm:
        return indices
    # The finest step in common use, so that thin slices are not thrown away.
    steps_mm = np.diff(heights_mm)
    fine_mm = max(np.quantile(steps_mm, 0.25, method="lower"), step_mm / 4)
    is_similar = np.abs(steps_mm - fine_mm) <= 4 * EVEN_STEP_TOLERANCE * fine_mm
    fine_mm = steps_mm[is_similar].mean() if is_similar.any() else fine_mm
    sources = np.interp(
        np.linspace(0, heights_mm[-1], round(heights_mm[-1] / fine_mm) + 1), heights_mm, indices
    )
    return np.where(np.abs(sources - sources.round()) < EVEN_STEP_TOLERANCE / 5, sources.round(), sources)


def _read_planes(
    shape: tuple[int, int, int], positions: list[list[Slice]], sources: Distances
) -> NDArray[np.int16]:
    hu = np.empty(shape, np.int16)
    reader = PixelReader()

    def read(copies: Sequence[Slice]) -> tuple[NDArray[np.int16], int]:
        plane, lowest_hu = reader.read(copies[0])
        for copy in copies[1:]:
            if not np.array_equal(plane, reader.read(copy)[0]):
                raise ScanRejectedError(
                    RejectionReason.GEOMETRY,
                    f"{copies[0].file.path.name} and {copy.file.path.name} show different images at one "
                    "position. Export one phase or reconstruction, under a series UID of its own.",
                )
        return plane, lowest_hu

    def fill_batch(start: int) -> int:
        rows = sources[start : start + SLICES_PER_TASK]
        planes = {n: read(positions[n]) for n in range(int(rows[0]), int(np.ceil(rows[-1])) + 1)}
        for target, source in zip(hu[start:], rows, strict=False):
            below, fraction = planes[int(source)][0], np.float32(source % 1)
            target[:] = (
                np.rint((1 - fraction) * below + fraction * planes[int(source) + 1][0]) if fraction else below
            )
        return min(lowest_hu for _, lowest_hu in planes.values())

    check_hounsfield(np.array(list(map_parallel(fill_batch, range(0, len(hu), SLICES_PER_TASK)))))
    return hu
