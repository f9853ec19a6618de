"""Reading the header of one DICOM file."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pydicom import uid
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import keyword_dict
from pydicom.dataset import Dataset
from pydicom.values import convert_SQ

from crossmix_client.data.io.archives import open_file
from crossmix_client.data.io.dicom.skimming import PIXEL_DATA, is_implicit, skim_elements
from crossmix_client.data.volume import MAX_VOXELS

HEAD_BYTES = 1 << 15
"""Nearly every header ends within this, so finding scans reads a small part of each file."""

MAX_HEADER_BYTES = 1 << 26
MAX_INFLATED_BYTES = 2 * MAX_VOXELS + MAX_HEADER_BYTES
MAX_CACHED_BYTES = 1024
GEOMETRY_TOLERANCE = 0.002
"""Direction cosines and pixel sizes in millimetres that differ by less than this are rounding."""

_KEYWORDS = """
    SpecificCharacterSet ImageType FrameType SOPClassUID AccessionNumber Modality Manufacturer
    SeriesDescription ManufacturerModelName PatientID BodyPartExamined SliceThickness ConvolutionKernel
    StudyInstanceUID SeriesInstanceUID SeriesNumber AcquisitionNumber FrameAcquisitionNumber
    TemporalPositionIndex ImagePositionPatient ImageOrientationPatient SamplesPerPixel NumberOfFrames Rows
    Columns PixelSpacing BitsAllocated BitsStored PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit
    RescaleIntercept RescaleSlope RescaleType SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence
    PatientAge PatientBirthDate PatientSex StudyDate ContrastBolusAgent ContrastBolusAgentSequence
    DerivationDescription
"""
_MACROS = """
    CTImageFrameTypeSequence CTReconstructionSequence FrameContentSequence PixelMeasuresSequence
    PixelValueTransformationSequence PlaneOrientationSequence PlanePositionSequence
"""
_NAMES = {keyword_dict[keyword]: keyword for keyword in _KEYWORDS.split()}
_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)


class Geometry(NamedTuple):
    """What the slices of one volume share."""

    rows: int
    columns: int
    spacing_mm: tuple[float, ...]
    orientation: tuple[float, ...]

    def is_close(self, other: "Geometry") -> bool:
        pairs = zip(self.spacing_mm + self.orientation, other.spacing_mm + other.orientation, strict=True)
        return self == other or (
            self[:2] == other[:2] and all(abs(a - b) < GEOMETRY_TOLERANCE for a, b in pairs)
        )

    def get_height_mm(self, position_mm: Sequence[float]) -> float:
        """Return a position's coordinate along the normal."""
        x, y, z = self.normal
        return x * position_mm[0] + y * position_mm[1] + z * position_mm[2]

    @property
    def normal(self) -> tuple[float, float, float]:
        a, b, c, d, e, f = self.orientation
        return b * f - c * e, c * d - a * f, a * e - b * d


@dataclass(frozen=True, eq=False)
class DicomFile:
    path: Path
    syntax: str
    implicit: bool
    frame_count: int
    body_start: int
    pixel_start: int
    """Zero if it has no pixels. In a deflated file this counts from the start of the inflated body."""

    pixel_bytes: int


@dataclass(frozen=True)
class Slice:
    """A single-frame file, or one frame of a multi-frame file."""

    file: DicomFile
    frame: int
    values: Mapping[str, bytes]

    def get_text(self, keyword: str) -> str:
        value = self.values.get(keyword, b"")
        if value.isascii() and b"\x1b" not in value:
            return value.decode().strip("\0 ")
        encodings = convert_encodings(
            self.values.get("SpecificCharacterSet", b"").decode().strip().split("\\")
        )
        return decode_bytes(value, encodings, set()).strip("\0 ")

    def get_numbers(self, keyword: str) -> tuple[float, ...]:
        """A decimal string's values, or none if it is absent or malformed."""
        text = self.values.get(keyword, b"")
        return (_cached_numbers if len(text) <= MAX_CACHED_BYTES else _parse_numbers)(text)

    def get_number(self, keyword: str, default: float) -> float:
        return (*self.get_numbers(keyword), default)[0]

    def get_integer(self, keyword: str, *, signed: bool = False) -> int:
        is_big_endian = self.file.syntax == uid.ExplicitVRBigEndian
        return int.from_bytes(
            self.values.get(keyword, b""), "big" if is_big_endian else "little", signed=signed
        )

    @property
    def modality(self) -> str:
        modality = self.get_text("Modality").upper()
        return "CT" if modality in ("", "OT") and self.get_text("SOPClassUID") in CT_CLASSES else modality

    @property
    def image_type(self) -> str:
        return (self.get_text("FrameType") or self.get_text("ImageType")).upper()

    @property
    def position_mm(self) -> tuple[float, ...]:
        return self.get_numbers("ImagePositionPatient")

    @property
    def geometry(self) -> Geometry | None:
        """None for what is not a cross-section of the patient: localizers, dose reports, screenshots."""
        spacing_mm = self.get_numbers("PixelSpacing")
        orientation = self.get_numbers("ImageOrientationPatient")
        has_position = (len(spacing_mm), len(orientation), len(self.position_mm)) == (2, 6, 3)
        if not has_position or "LOCALIZER" in self.image_type or self.get_integer("SamplesPerPixel") > 1:
            return None
        return Geometry(self.get_integer("Rows"), self.get_integer("Columns"), spacing_mm, orientation)


def _parse_numbers(text: bytes) -> tuple[float, ...]:
    try:
        # Some exporters write decimal commas, after their locale.
        numbers = tuple(map(float, text.rstrip(b"\0").replace(b",", b".").split(b"\\")))
    except ValueError:
        return ()
    return numbers if math.isfinite(sum(numbers)) else ()


_cached_numbers = lru_cache(maxsize=256)(_parse_numbers)
"""The slices of a series repeat nearly every value."""


def read_slices(path: Path) -> list[Slice]:
    """Return the images in a file. Reports, DICOMDIRs and files that are not DICOM have none."""
    with open_file(path) as file:
        head = file.read(HEAD_BYTES)
        has_preamble = head[128:132] == b"DICM"
        if not has_preamble and not head.startswith((b"DICM", *_FIRST_GROUPS)):
            return []
        start = 132 if has_preamble else 4 * head.startswith(b"DICM")
        try:
            while True:
                source, values = _skim_file(path, head, start)
                if (
                    source.pixel_start
                    or len(head) > MAX_HEADER_BYTES
                    or not (more := file.read(7 * len(head)))
                ):
                    return _build_slices(source, values)
                head += more
        except (ValueError, zlib.error):
            if has_preamble:
                raise
            return []  # its first bytes only resemble DICOM


def inflate_bytes(data: bytes, max_bytes: int = MAX_INFLATED_BYTES) -> bytes:
    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, max_bytes)


def _skim_file(path: Path, head: bytes, start: int) -> tuple[DicomFile, dict[str, bytes]]:
    is_big_endian = head[start : start + 2] == b"\x00\x08"
    syntax: str = uid.ExplicitVRBigEndian if is_big_endian else uid.ExplicitVRLittleEndian
    if head[start : start + 2] == b"\x02\x00":
        meta = skim_elements(
            head, start, {0x00020000: "length", 0x00020010: "syntax"}, range(0x00030000, 1 << 32)
        )
        syntax = meta.values.get("syntax", b"").decode().strip("\0 ") or syntax
        if syntax == uid.DeflatedExplicitVRLittleEndian and "length" in meta.values:
            start += 12 + int.from_bytes(meta.values["length"], "little")  # deflated bytes can pass for a tag
        elif meta.stop is None:
            raise ValueError("it ends within its header")
        else:
            start = meta.stop
    body, offset = head, start
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        body, offset = inflate_bytes(head[start:], min(64 * len(head), MAX_HEADER_BYTES)), 0
    elements = skim_elements(
        body, offset, _NAMES, range(PIXEL_DATA, PIXEL_DATA + 1), little=syntax != uid.ExplicitVRBigEndian
    )
    frame_count = int(elements.values.get("NumberOfFrames", b"").strip(b"\0 ") or 1) or 1
    source = DicomFile(
        path,
        syntax,
        is_implicit(body, offset),
        frame_count,
        start,
        elements.value_start,
        elements.value_bytes,
    )
    return source, elements.values


def _build_slices(source: DicomFile, values: dict[str, bytes]) -> list[Slice]:
    image = Slice(source, 0, values)
    if not source.pixel_start and "Rows" not in values:
        if image.get_text("SOPClassUID") in CT_CLASSES:
            raise ValueError("it ends within its header")
        return []
    if source.frame_count == 1 and values.keys().isdisjoint(_GROUPS):
        return [image]
    little = source.syntax != uid.ExplicitVRBigEndian
    shared, per_frame = (convert_SQ(values.pop(keyword, b""), source.implicit, little) for keyword in _GROUPS)
    for group in shared:
        values |= _read_macro_values(group)
    if len(per_frame) != source.frame_count:  # the frames have no positions
        return [Slice(source, 0, {**values, "ImagePositionPatient": b""})]
    return [Slice(source, frame, values | _read_macro_values(group)) for frame, group in enumerate(per_frame)]


def _read_macro_values(group: Dataset) -> dict[str, bytes]:
    elements = (e for macro in _MACROS.split() for item in group.get(macro) or () for e in item.elements())
    return {_NAMES[e.tag]: e.value for e in elements if e.tag in _NAMES and isinstance(e.value, bytes)}
