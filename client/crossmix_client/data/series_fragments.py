"""Rejoining a series whose identifiers change from slice to slice, as some anonymizers write it."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from crossmix_client.data.directories import ScanPart
from crossmix_client.data.io.dicom.series import Series
from crossmix_client.data.io.dicom.stacking import GAP_STEPS
from crossmix_client.data.scan import PLACEHOLDER_IDS

MIN_SINGLE_SLICES = 3
STEP_TOLERANCE = 0.1

_CHANGING_PATIENT_MESSAGE = (
    "Its PatientID changes from slice to slice, so its patient is unknown. "
    "Export it again, with one PatientID and one set of UIDs for the whole series."
)

_SCOPES: tuple[Callable[[ScanPart, Series], object], ...] = (
    # Fragments of one series share one of these, in order of confidence.
    lambda part, series: (series.patient_id, part.directory),
    lambda part, series: (series.patient_id, series.study_uid or part.directory),
    lambda part, series: (
        posixpath.dirname(part.directory) if series.patient_id.lower() in PLACEHOLDER_IDS else "",
        series.patient_id,
    ),
    lambda part, series: part.directory,
    lambda part, series: series.uid or part.directory,
)


def join_fragments(parts: Sequence[ScanPart]) -> list[ScanPart]:
    """Give the fragments of each series the identifiers of the largest, or a defect if patients differ."""
    parts = list(parts)
    for get_scope in _SCOPES:
        groups: dict[object, dict[int, Series]] = defaultdict(dict)
        for index, part in enumerate(parts):
            if (series := part.series) and series.is_volume and series.geometry:
                rows, columns, spacing_mm, orientation = series.geometry
                geometry = rows, columns, *(round(number, 2) for number in spacing_mm + orientation)
                protocol = series.number, series.description, dict(series.attributes).get("study_date")
                groups[get_scope(part, series), protocol, geometry][index] = series
        for group in groups.values():
            single_slices = {index: series for index, series in group.items() if not series.extent_mm}
            fragments = next((g for g in (group, single_slices) if _is_one_series(list(g.values()))), {})
            if fragments:
                largest = max(fragments.values(), key=lambda series: (series.position_count, series[:3]))
                has_one_patient = len({series.patient_id for series in fragments.values()}) == 1
                for index, series in fragments.items():
                    joined = series._replace(
                        patient_id=largest.patient_id,
                        study_uid=largest.study_uid,
                        uid=largest.uid,
                        defect=series.defect if has_one_patient else _CHANGING_PATIENT_MESSAGE,
                    )
                    parts[index] = parts[index]._replace(series=joined)
    return parts


def _is_one_series(fragments: list[Series]) -> bool:
    """Whether the fragments have several identifiers, and together fill one evenly spaced stack."""
    if len({series[:3] for series in fragments}) < 2:
        return False
    whole = Series.from_parts(fragments)
    steps_mm = [series.step_mm for series in fragments if series.extent_mm]
    if not steps_mm:
        if len(fragments) < MIN_SINGLE_SLICES or not whole.extent_mm:
            return False
        if len({series.patient_id for series in fragments}) == 1:
            return True  # stacking reports any gap
    step_mm = whole.extent_mm / (whole.position_count - 1)
    ends_mm = sorted(end for series in fragments for end in {series.low_mm, series.high_mm})
    return bool(
        abs(step_mm - whole.step_mm) <= STEP_TOLERANCE * step_mm
        and np.diff(ends_mm).min() > step_mm / 2
        and _is_contiguous(fragments, step_mm)
    )


def _is_contiguous(fragments: list[Series], step_mm: float) -> bool:
    """Whether each fragment continues the lower ones, or lies inside them, where it fills a gap."""
    spans = sorted((series.low_mm, series.high_mm) for series in fragments)
    end_mm = spans[0][1]
    for low_mm, high_mm in spans[1:]:
        if high_mm > end_mm and not 0 < low_mm - end_mm <= GAP_STEPS * step_mm:
            return False
        end_mm = max(end_mm, high_mm)
    return True
