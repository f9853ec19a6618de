"""The patient and acquisition attributes of a scan, from its DICOM header and its row of the label table."""

import contextlib
import datetime
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Sex = Literal["female", "male", "other"]
Split = Literal["train", "test"]

MAX_AGE_YEARS = 130
MAX_THICKNESS_MM = 50
DAYS_PER_YEAR = 365.25
_YEARS_PER_UNIT = {"d": 1 / DAYS_PER_YEAR, "w": 7 / DAYS_PER_YEAR, "m": 1 / 12, "y": 1, "": 1}
_NUMBER = r"(\d{1,4}(?:[.,]\d+)?)"
_SEXES: dict[str, Sex] = {
    **dict.fromkeys(["f", "female", "woman", "w"], "female"),
    **dict.fromkeys(["m", "male", "man"], "male"),
    **dict.fromkeys(["o", "other"], "other"),
}
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "val", "valid", "validation", "holdout", "heldout"], "test"),
}
_BOOLEANS = {
    **dict.fromkeys(["yes", "y", "true", "1", "1.0"], True),
    **dict.fromkeys(["no", "n", "false", "0", "0.0", "none"], False),
}
_VENDORS = {
    "GE": r"ge\b|general electric",
    "Siemens": "siemens",
    "Philips": "philips",
    "Canon": "canon|toshiba",
    "United Imaging": "uih|united imaging",
}


@dataclass(frozen=True)
class ScanMetadata:
    """Each field is None if it is unknown."""

    age_years: float | None = None
    sex: Sex | None = None
    study_date: datetime.date | None = None
    vendor: str | None = None
    kernel: str | None = None
    thickness_mm: float | None = None
    """The slice thickness. Where no header or table gives it, the step between slices."""

    contrast: bool | None = None
    """In DICOM, whether the header names a contrast agent."""

    split: Split | None = None


def parse_age(text: str) -> float | None:
    """Parse `63`, `63.5`, `63 years`, `90+` or DICOM's `018M` into years."""
    if match := re.fullmatch(rf"{_NUMBER}\+? ?(?:([dwmy])[a-z]*)?", text.lower()):
        years = float(match[1].replace(",", ".")) * _YEARS_PER_UNIT[match[2] or ""]
        return years if years <= MAX_AGE_YEARS else None
    return None


def parse_date(text: str) -> datetime.date | None:
    """Parse a date that starts with its year. The order of day and month is ambiguous in other forms."""
    if match := re.match(r"(\d{4})(\d\d)(\d\d)|(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text):
        with contextlib.suppress(ValueError):
            return datetime.date(*(int(group) for group in match.groups() if group))
    return None


def parse_thickness(text: str) -> float | None:
    match = re.fullmatch(rf"{_NUMBER} ?(?:mm)?", text.lower())
    thickness_mm = float(match[1].replace(",", ".")) if match else 0
    return thickness_mm if 0 < thickness_mm <= MAX_THICKNESS_MM else None


def parse_vendor(text: str) -> str:
    """Give the spellings of one manufacturer one name."""
    return next((name for name, pattern in _VENDORS.items() if re.match(pattern, text.lower())), text)


_PARSERS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    # By attribute: the field of `ScanMetadata`, its parser, and the accepted form.
    "age": ("age_years", parse_age, "a number of years"),
    "sex": ("sex", lambda text: _SEXES.get(text.lower()), "F, M or O"),
    "study_date": ("study_date", parse_date, "YYYY-MM-DD"),
    "vendor": ("vendor", parse_vendor, "text"),
    "kernel": ("kernel", str, "text"),
    "thickness": ("thickness_mm", parse_thickness, "a number of millimetres"),
    "contrast": ("contrast", lambda text: _BOOLEANS.get(text.lower()), "yes or no"),
    "split": ("split", lambda text: _SPLITS.get(re.sub(r"[\W_]", "", text.lower())), "train or test"),
}


def parse_metadata(*sources: Mapping[str, str]) -> ScanMetadata:
    """Parse text by attribute name. A valid value in a later source overrides the earlier ones."""
    return ScanMetadata(
        **{
            name: value
            for source in sources
            for attribute, (name, parse, _) in _PARSERS.items()
            if source.get(attribute) and (value := parse(source[attribute])) is not None
        }
    )


def get_expected_form(attribute: str, text: str) -> str | None:
    """Return the form that `attribute` must have if `text` lacks it, and None if `text` is valid."""
    if attribute not in _PARSERS:
        return None
    _, parse, expected_form = _PARSERS[attribute]
    return expected_form if parse(text) is None else None
