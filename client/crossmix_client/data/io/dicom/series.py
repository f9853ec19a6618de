"""The summary of a DICOM series that its headers give."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crossmix_client.data.io.dicom.headers import Geometry, Slice
from crossmix_client.data.metadata import DAYS_PER_YEAR, parse_date

PARALLEL_COSINE = 0.99
MIN_SLAB_MM = 4
"""An original series that is thinner is no projection, whatever its description: "thin for MIP" is common."""

_PROJECTION_PATTERN = re.compile(
    r"(?<![A-Z])((THIN|THICK|AX|T)?MIPS?|M(IN|AX)[_ -]?IP|VRT)(?![A-Z])|VOLUME.RENDER|INTENSITY.PROJECTION"
)
_NO_CONTRAST_PATTERN = re.compile(r"(no|none|n|0|native|nativ|without|non|unenhanced)\b|$", re.IGNORECASE)
_ATTRIBUTE_KEYWORDS = {
    "age": "PatientAge",
    "sex": "PatientSex",
    "study_date": "StudyDate",
    "vendor": "Manufacturer",
    "kernel": "ConvolutionKernel",
    "thickness": "SliceThickness",
}

PROJECTION_MESSAGE = (
    "It is a projection, such as a MIP, and not a cross-section. Export the original axial series."
)


class Series(NamedTuple):
    """A series that mixes geometries has one of these for each."""

    patient_id: str
    study_uid: str
    uid: str
    modality: str
    geometry: Geometry | None
    accession: str
    number: float
    description: str
    body_part: str
    scanner: str
    thickness_mm: float
    is_original: bool
    low_mm: float
    """The lowest position along the normal."""

    high_mm: float
    step_mm: float
    position_count: int
    attributes: tuple[tuple[str, str], ...]
    """Names and values for `parse_metadata`."""

    defect: str
    """The message with which it is rejected, or "" if its headers are usable."""

    @classmethod
    def from_slices(cls, first: Slice, heights_mm: Sequence[float]) -> "Series":
        """Summarize a series from its first slice's header and every slice's position along the normal."""
        positions_mm = np.unique(np.round(heights_mm, 2))
        scanner = f"{first.get_text('Manufacturer')} {first.get_text('ManufacturerModelName')}"
        return cls(
            *get_series_key(first),
            first.geometry,
            accession=first.get_text("AccessionNumber"),
            number=first.get_number("SeriesNumber", 0),
            description=first.get_text("SeriesDescription"),
            body_part=first.get_text("BodyPartExamined"),
            scanner=scanner.strip() or "unknown",
            thickness_mm=first.get_number("SliceThickness", 0),
            is_original=not first.image_type.startswith("DERIVED"),
            low_mm=float(positions_mm[0]),
            high_mm=float(positions_mm[-1]),
            step_mm=float(np.median(np.diff(positions_mm))) if len(positions_mm) > 1 else np.inf,
            position_count=len(positions_mm),
            attributes=tuple(_read_attributes(first).items()),
            defect=PROJECTION_MESSAGE if _is_projection(first) else "",
        )

    @classmethod
    def from_parts(cls, parts: Sequence["Series"]) -> "Series":
        """Merge the parts of a series that is spread over several directories."""
        if len(parts) == 1:
            return parts[0]
        steps_mm = np.diff(np.unique([part.low_mm for part in parts]))
        step_mm = min(part.step_mm for part in parts)
        return parts[0]._replace(
            low_mm=min(part.low_mm for part in parts),
            high_mm=max(part.high_mm for part in parts),
            step_mm=float(np.median(steps_mm)) if step_mm == np.inf and len(steps_mm) else step_mm,
            position_count=sum(part.position_count for part in parts),
        )

    def is_continued_by(self, other: "Series") -> bool:
        """Whether `other` holds more of the same volume, so that this series alone is incomplete."""
        if not (self.geometry and other.geometry):
            return False
        if np.dot(self.geometry.normal, other.geometry.normal) < PARALLEL_COSINE:
            return False
        if not self.extent_mm:
            return other.low_mm != self.low_mm
        middle_mm = (other.low_mm + other.high_mm) / 2
        return other.uid == self.uid and other.extent_mm > 0 and not self.low_mm <= middle_mm <= self.high_mm

    @property
    def is_volume(self) -> bool:
        return self.modality == "CT" and self.geometry is not None

    @property
    def extent_mm(self) -> float:
        return self.high_mm - self.low_mm

    @property
    def title(self) -> str:
        return f"series {self.number:g} {self.description}".strip()


def get_series_key(image: Slice) -> tuple[str, str, str, str]:
    return (
        image.get_text("PatientID"),
        image.get_text("StudyInstanceUID"),
        image.get_text("SeriesInstanceUID"),
        image.modality,
    )


def is_same_geometry(first: Geometry | None, second: Geometry | None) -> bool:
    return first.is_close(second) if first and second else first is second


def _is_projection(image: Slice) -> bool:
    text = image.image_type
    if text.startswith("DERIVED") or image.get_number("SliceThickness", 0) >= MIN_SLAB_MM:
        text += f" {image.get_text('SeriesDescription')} {image.get_text('DerivationDescription')}".upper()
    return bool(_PROJECTION_PATTERN.search(text))


def _read_attributes(image: Slice) -> dict[str, str]:
    attributes = {name: image.get_text(keyword) for name, keyword in _ATTRIBUTE_KEYWORDS.items()}
    birth_date, study_date = (parse_date(image.get_text(key)) for key in ("PatientBirthDate", "StudyDate"))
    if not attributes["age"] and birth_date and study_date and birth_date < study_date:
        attributes["age"] = f"{(study_date - birth_date).days / DAYS_PER_YEAR:.1f}"
    has_agent = not _NO_CONTRAST_PATTERN.match(image.get_text("ContrastBolusAgent"))
    attributes["contrast"] = "yes" if has_agent or image.values.get("ContrastBolusAgentSequence") else "no"
    return {name: text for name, text in attributes.items() if text}
