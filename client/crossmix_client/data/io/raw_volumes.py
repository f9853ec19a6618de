"""Reading NRRD and MetaImage: a text header, followed by raw or deflated voxels or naming their file."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.io.archives import open_file
from crossmix_client.data.volume import (
    LPS,
    Affine,
    ScanRejectedError,
    Volume,
    build_volume,
    check_volume_shape,
)
from crossmix_common.core.rejections import RejectionReason

NRRD_SUFFIXES = (".nrrd", ".nhdr")
SUFFIXES = (*NRRD_SUFFIXES, ".mha", ".mhd")
DETACHED_SUFFIXES = (".nhdr", ".mhd")
MAX_HEADER_BYTES = 1 << 20
CHUNK_BYTES = 1 << 20

_NRRD_SPACES = {
    **dict.fromkeys(["left-posterior-superior", "lps"], LPS),
    **dict.fromkeys(["right-anterior-superior", "ras"], np.eye(4)),
    **dict.fromkeys(["left-anterior-superior", "las"], np.diag([-1.0, 1, 1, 1])),
}
_TYPE_NAMES = {
    "i1": "signed char,int8,int8_t,met_char",
    "u1": "uchar,unsigned char,uint8,uint8_t,met_uchar",
    "i2": "short,short int,signed short,signed short int,int16,int16_t,met_short",
    "u2": "ushort,unsigned short,unsigned short int,uint16,uint16_t,met_ushort",
    "i4": "int,signed int,int32,int32_t,met_int,met_long",
    "u4": "uint,unsigned int,uint32,uint32_t,met_uint,met_ulong",
    "i8": "longlong,long long,long long int,int64,int64_t,met_long_long",
    "f4": "float,met_float",
    "f8": "double,met_double",
}
_TYPES = {name: code for code, names in _TYPE_NAMES.items() for name in names.split(",")}


@dataclass(frozen=True)
class _Header:
    sizes: tuple[int, ...]
    """From the fastest axis to the slowest."""

    dtype: np.dtype[Any]
    affine: Affine
    is_compressed: bool
    data_file: str
    """Empty if the voxels follow the header."""


def read_raw_volume(path: Path) -> Volume:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_file(path))
        header = _read_header(path, file)
        shape = check_volume_shape(header.sizes)
        if header.data_file:
            file = stack.enter_context(open_file(path.with_name(header.data_file)))
        size_bytes = math.prod(shape) * header.dtype.itemsize
        data = _inflate_file(file, size_bytes) if header.is_compressed else file.read(size_bytes + 1)
    if len(data) < size_bytes or data[size_bytes:].strip():
        raise EOFError(f"its voxels are not the {size_bytes:,} bytes that its header declares")
    values: NDArray[Any] = np.frombuffer(data, header.dtype, math.prod(shape)).reshape(shape)
    return build_volume(shape, header.affine, values.__getitem__)


def find_data_file(path: Path) -> str:
    """Return the name of the file that holds the voxels of a detached header, or "" if there is none."""
    if path.name.lower().endswith(DETACHED_SUFFIXES):
        with contextlib.suppress(Exception), open_file(path) as file:  # `read_raw_volume` reports the error
            return _read_header(path, file).data_file
    return ""


def _read_header(path: Path, file: IO[bytes]) -> _Header:
    parse = _parse_nrrd if path.name.lower().endswith(NRRD_SUFFIXES) else _parse_metaimage
    header = parse(_iter_header_lines(file))
    if "/" in header.data_file or "%" in header.data_file or header.data_file.startswith("LIST"):
        _reject_feature(f"the data file '{header.data_file}', which is not one file beside it")
    return header


def _iter_header_lines(file: IO[bytes]) -> Iterator[str]:
    while line := file.readline(MAX_HEADER_BYTES):
        if file.tell() >= MAX_HEADER_BYTES:
            raise ValueError("its header is over 1 MiB")
        yield line.decode(errors="surrogateescape")


def _parse_nrrd(lines: Iterator[str]) -> _Header:
    import nrrd

    fields = nrrd.read_header(lines)
    space = _NRRD_SPACES.get(fields.get("space", "").lower())
    if space is None or "space directions" not in fields:
        _reject_missing_geometry("'space' and 'space directions'")
    if fields["encoding"] not in ("raw", "gzip", "gz"):
        _reject_feature(f"the encoding '{fields['encoding']}'")
    if any(fields.get(key) for key in ("byte skip", "byteskip", "line skip", "lineskip")):
        _reject_feature("a byte or line skip")
    if set(fields.get("space units", [])) - {"mm", ""}:
        _reject_feature(f"the units {fields['space units']}, not mm")
    sizes = tuple(map(int, fields["sizes"]))
    check_volume_shape(sizes)
    affine = np.eye(4)
    affine[:3, :3] = np.transpose(fields["space directions"][:3])
    affine[:3, 3] = fields.get("space origin", 0)
    dtype = _get_dtype(fields["type"], is_big_endian=fields.get("endian") == "big")
    data_file = fields.get("data file", fields.get("datafile", "")).removeprefix("./")
    return _Header(sizes, dtype, space @ affine, fields["encoding"] != "raw", data_file)


def _parse_metaimage(lines: Iterator[str]) -> _Header:
    fields = {}
    for line in lines:
        key, _, value = line.partition("=")
        fields[key.strip()] = value.strip()
        if "ElementDataFile" in fields:
            break

    def get_numbers(*keys: str) -> list[float]:
        return next(([float(word) for word in fields[key].split()] for key in keys if key in fields), [])

    def is_true(key: str) -> bool:
        return fields.get(key, "").lower().startswith(("t", "1"))

    sizes = tuple(map(int, fields["DimSize"].split()))
    check_volume_shape((*sizes, int(fields.get("ElementNumberOfChannels", 1))))
    spacing_mm = get_numbers("ElementSpacing", "ElementSize")
    directions = get_numbers("TransformMatrix", "Orientation", "Rotation")
    if not (spacing_mm and directions):
        _reject_missing_geometry("ElementSpacing and TransformMatrix")
    if any(get_numbers("HeaderSize")) or ("BinaryData" in fields and not is_true("BinaryData")):
        _reject_feature("a HeaderSize or text data")
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(directions, (len(sizes), -1))[:3, :3].T * spacing_mm[:3]
    affine[:3, 3] = get_numbers("Offset", "Position", "Origin")[:3] or 0
    is_big_endian = is_true("BinaryDataByteOrderMSB") or is_true("ElementByteOrderMSB")
    dtype = _get_dtype(fields["ElementType"], is_big_endian=is_big_endian)
    data_file = fields["ElementDataFile"].removeprefix("./")
    data_file = "" if data_file.upper() == "LOCAL" else data_file
    return _Header(sizes, dtype, LPS @ affine, is_true("CompressedData"), data_file)


def _get_dtype(name: str, *, is_big_endian: bool) -> np.dtype[Any]:
    if name.lower() not in _TYPES:
        _reject_feature(f"the type '{name}'")
    return np.dtype(f"{'>' if is_big_endian else '<'}{_TYPES[name.lower()]}")


def _inflate_file(file: IO[bytes], max_bytes: int) -> bytearray:
    """Inflate a zlib or gzip stream, stopping just past `max_bytes`."""
    inflater, data = zlib.decompressobj(zlib.MAX_WBITS | 32), bytearray()
    while len(data) <= max_bytes and not inflater.eof and (chunk := file.read(CHUNK_BYTES)):
        data += inflater.decompress(chunk, max_bytes + 1 - len(data))
    if not inflater.eof:
        raise EOFError("its compressed voxels do not end where its header declares")
    return data


def _reject_missing_geometry(fields: str) -> NoReturn:
    raise ScanRejectedError(
        RejectionReason.GEOMETRY,
        f"Its header does not give the patient's orientation and spacing ({fields}). "
        "Convert it again from DICOM.",
    )


def _reject_feature(feature: str) -> NoReturn:
    raise ScanRejectedError(
        RejectionReason.UNREADABLE, f"Its header has {feature}, which is not supported. Save it as NIfTI."
    )
