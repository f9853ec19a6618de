"""Choosing one series of a study: headers give the order of preference, and the images decide."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from crossmix_client.data.io.dicom.headers import read_slices
from crossmix_client.data.io.dicom.lung_profile import (
    LungProfile,
    choose_by_content,
    measure_lung_profile,
    select_sample_indices,
)
from crossmix_client.data.io.dicom.series import PROJECTION_MESSAGE, Series
from crossmix_client.data.scan import Scan

WHOLE_CHEST_MM = 250
AXIAL_COSINE = 0.8
_CHEST_PATTERN = re.compile(r"chest|th[oó]ra|torac|t[oó]rax|\bthx|lung|pulm|poumon|hrct|ctpa", re.IGNORECASE)
_OTHER_PATTERN = re.compile(r"abd|pelvi|liver|head|brain|skull|neck|spine|\bleg|extremit", re.IGNORECASE)
_PROJECTION_REASON = "it is a projection"


def _is_other_body_part(series: Series) -> bool:
    for text in (series.description, series.body_part):
        if _CHEST_PATTERN.search(text):
            return False
        if _OTHER_PATTERN.search(text):
            return True
    return False


_RULES: list[tuple[str, Callable[[Series], float], float]] = [
    # The reason for losing, the score, and the fraction of the best score that a series needs to stay.
    (_PROJECTION_REASON, lambda series: series.defect != PROJECTION_MESSAGE, 1),
    ("it covers much less", lambda series: min(series.extent_mm, WHOLE_CHEST_MM), 0.5),
    ("it is of another body part", lambda series: not _is_other_body_part(series), 1),
    ("it is not axial", lambda s: s.geometry is not None and abs(s.geometry.normal[2]) > AXIAL_COSINE, 1),
    ("it is derived", lambda series: series.is_original, 1),
    ("it covers less", lambda series: min(series.extent_mm, WHOLE_CHEST_MM), 0.9),
    ("its slices are further apart", lambda series: 1 / series.step_mm, 0.95),
]


def select_series(study: Sequence[Scan], profiles: dict[str, LungProfile]) -> Scan:
    """Return the series to use, with the others in `passed_over`.

    Args:
        study: The CT volumes of one study.
        profiles: Measurements by scan fingerprint. New ones are added.
    """
    series = dict(enumerate(scan.series for scan in study if scan.series))
    candidates = {
        i: each for i, each in series.items() if each.extent_mm and each.defect != PROJECTION_MESSAGE
    }
    reasons: dict[int, str] = {}

    def get_profile(index: int) -> LungProfile:
        scan, is_first = study[index], not reasons
        reasons[index] = "it shows less of the lungs"
        if scan.fingerprint not in profiles:
            try:
                profiles[scan.fingerprint] = _measure_scan(scan)
            except Exception:  # a damaged first choice stands, so that reading it reports the cause
                return LungProfile(0, is_whole=is_first)
        if profiles[scan.fingerprint].is_projection:
            reasons[index] = _PROJECTION_REASON
        return profiles[scan.fingerprint]

    if len(candidates) > 1:
        selected = choose_by_content(_iter_by_preference(candidates), get_profile)
        measured = list(reasons)
        reasons = {index: reasons[index] for index in measured[: measured.index(selected)]}
    selected, header_reasons = _apply_rules({i: each for i, each in series.items() if i not in reasons})
    passed_over = tuple((study[index], reason) for index, reason in (reasons | header_reasons).items())
    return replace(study[selected], passed_over=passed_over)


def describe_choice(scan: Scan) -> str | None:
    """Say which series of its study `scan` is and why, if there were several."""
    if not (scan.series and scan.passed_over):
        return None
    others = (
        f"{other.series.title} in {other.name} ({reason})"
        for other, reason in scan.passed_over
        if other.series
    )
    return f"used {scan.series.title}, not {' or '.join(others)}."


def _apply_rules(series: dict[int, Series]) -> tuple[int, dict[int, str]]:
    """Return the index that the headers prefer, and the reason against each other index."""
    remaining = sorted(series, key=lambda index: (series[index].number, series[index].uid))
    reasons: dict[int, str] = {}
    for reason, get_score, fraction in _RULES:
        min_score = fraction * max(get_score(series[index]) for index in remaining)
        reasons |= {index: reason for index in remaining if get_score(series[index]) < min_score}
        remaining = [index for index in remaining if index not in reasons]
    return remaining[0], reasons | dict.fromkeys(remaining[1:], "its series number comes later")


def _iter_by_preference(series: dict[int, Series]) -> Iterator[int]:
    while series:
        index, reasons = _apply_rules(series)
        yield index
        series = {other: series[other] for other in reasons}


def _measure_scan(scan: Scan) -> LungProfile:
    samples = [(part, location) for part in scan.parts for location in part.samples]
    if len(scan.parts) > 1:
        samples = [samples[i] for i in select_sample_indices([location.height_mm for _, location in samples])]
    paths: list[Path] = [scan.root / part.directory / part.names[loc.file_index] for part, loc in samples]
    slices = {path: read_slices(path) for path in set(paths)}
    return measure_lung_profile(
        [slices[path][loc.frame] for path, (_, loc) in zip(paths, samples, strict=True)]
    )
