"""Reading a few elements of a DICOM header.

pydicom builds an object for every element and sequence that it passes, which takes longer than reading and
resampling the slice's pixels. A site has millions of slices, so their headers are skimmed instead.
"""

from collections.abc import Mapping
from struct import Struct
from typing import NamedTuple

from pydicom.valuerep import EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32

PIXEL_DATA = 0x7FE00010
_DELIMITERS = (0xFFFEE00D, 0xFFFEE0DD)
_UNDEFINED = 0xFFFFFFFF
_SHORT, _LONG = ({vr.encode() for vr in vrs} for vrs in (EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32))
_LITTLE, _BIG = ((Struct(f"{order}HH2sH").unpack_from, Struct(f"{order}L").unpack_from) for order in "<>")


class Skimmed(NamedTuple):
    values: dict[str, bytes]
    stop: int | None
    """Where the element that ended the search starts, or None if the data ended first."""

    value_start: int = 0
    value_bytes: int = 0


def is_implicit(data: bytes, start: int) -> bool:
    """Some writers name one encoding and use the other, so the first element decides."""
    return data[start + 4 : start + 6] not in _SHORT | _LONG


def skim_elements(
    data: bytes, start: int, requested: Mapping[int, str], ends: range, *, little: bool = True
) -> Skimmed:
    """Return the raw values of the requested top-level elements, up to the first whose tag is in `ends`."""
    header, long_length = _LITTLE if little else _BIG
    implicit = is_implicit(data, start)
    values: dict[str, bytes] = {}
    offset, depth, sequence, last_offset, first_end = start, 0, (0, 0), len(data) - 12, ends.start
    while (start := offset) <= last_offset:
        group, element, vr, length = header(data, offset)
        offset += 8
        if implicit or group == 0xFFFE or vr not in _SHORT:
            if not implicit and group != 0xFFFE and vr in _LONG:
                offset += 4
            (length,) = long_length(data, offset - 4)
        tag = group << 16 | element
        if tag >= first_end and not depth and tag in ends:
            return Skimmed(values, start, offset, length)
        if length == _UNDEFINED:  # a sequence or an item, which runs to its delimiter
            sequence = sequence if depth else (tag, offset)
            depth += 1
            continue
        if depth:
            depth -= tag in _DELIMITERS
            if not depth and sequence[0] in requested:
                values[requested[sequence[0]]] = data[sequence[1] : start]
        elif tag in requested:
            values[requested[tag]] = data[offset : offset + length]
        if not tag and not length:
            raise ValueError("its header turns into zeros")
        offset += length
    return Skimmed(values, None)
