"""Decoding a slice into Hounsfield units. Every decoder is under a BSD or MIT style licence."""

import io
import threading
from collections.abc import Callable
from typing import Any

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels.utils import get_j2k_parameters

from crossmix_client.data.io.archives import is_archived, open_file
from crossmix_client.data.io.dicom.headers import DicomFile, Slice, inflate_bytes
from crossmix_client.data.volume import AIR_HU, PADDING_HU, ScanRejectedError
from crossmix_common.core.rejections import RejectionReason

_ROOT = "1.2.840.10008.1.2."
_NATIVE = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
)
_JPEG = {f"{_ROOT}4.{n}" for n in (50, 51, 53, 55, 57, 70)}
_JPEG_LS = {f"{_ROOT}4.{n}" for n in (80, 81)}
_JPEG_2000 = {f"{_ROOT}4.{n}" for n in (90, 91, 92, 93, 201, 202, 203)}
_JPEG_XL = {f"{_ROOT}4.{n}" for n in (110, 111, 112)}
_END_OF_IMAGE = b"\xff\xd9"
_LOWEST_AIR_HU = -1024

_CODECS: dict[str, Callable[..., NDArray[Any]]] = {
    **dict.fromkeys(_JPEG, imagecodecs.jpeg8_decode),
    **dict.fromkeys(_JPEG_LS, imagecodecs.jpegls_decode),
    **dict.fromkeys(_JPEG_2000, imagecodecs.jpeg2k_decode),
    **dict.fromkeys(_JPEG_XL, imagecodecs.jpegxl_decode),
}
_ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES = f"{_ROOT}1.98", f"{_ROOT}8.1"
_SYNTAXES = {*_NATIVE, *_CODECS, uid.RLELossless, _ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES}


class PixelReader:
    """Reads the slices of one series, from several threads at once."""

    def __init__(self) -> None:
        self._frames: dict[DicomFile, list[bytes]] = {}
        self._lock = threading.Lock()

    def read(self, image: Slice) -> tuple[NDArray[np.int16], int]:
        """Return the slice with its padding as air, and its lowest HU outside the padding."""
        try:
            stored = self._read_stored_values(image)
        except (ScanRejectedError, MemoryError):
            raise
        except Exception as error:
            raise ScanRejectedError(
                RejectionReason.UNREADABLE,
                f"The pixels of {image.file.path.name} are truncated, damaged or unreadable ({error}). "
                "Copy or export the series again.",
            ) from error
        slope, intercept = image.get_number("RescaleSlope", 1), image.get_number("RescaleIntercept", 0)
        unit = image.get_text("RescaleType").upper()
        if not slope or not (unit in ("", "US") or unit.startswith(("HU", "HOUNSFIELD"))):  # US: unspecified
            raise ScanRejectedError(
                RejectionReason.NOT_HU,
                f"It is not in Hounsfield units (rescale type '{unit}', slope {slope:g}). "
                "Export the conventional CT, not a map derived from it.",
            )
        source = stored.astype(np.float64) if stored.itemsize > 2 else stored
        hu = np.asarray(cv2.addWeighted(source, slope, source, 0, intercept, dtype=cv2.CV_16S), np.int16)
        if (declared := _find_declared_padding(image, stored, slope, intercept)) is not None:
            np.copyto(hu, PADDING_HU, where=declared)
        # Unsigned, the padding wraps round to above all else. That spares a slow minimum under a mask.
        lowest_hu = int((hu - (PADDING_HU + 1)).view(np.uint16).min()) + PADDING_HU + 1
        np.copyto(hu, AIR_HU, where=hu <= PADDING_HU)
        return hu, lowest_hu if lowest_hu < 1 << 15 else 0

    def _read_stored_values(self, image: Slice) -> NDArray[Any]:
        syntax, shape = image.file.syntax, (image.get_integer("Rows"), image.get_integer("Columns"))
        if syntax not in _SYNTAXES:
            raise ScanRejectedError(
                RejectionReason.UNREADABLE,
                f"Its transfer syntax, {syntax}, is not one for CT. Export the series uncompressed.",
            )
        allocated, signed = image.get_integer("BitsAllocated"), image.get_integer("PixelRepresentation")
        bits = min(image.get_integer("BitsStored") or allocated, allocated)
        dtype = np.dtype(f"{'i' if signed else 'u'}{allocated // 8}")
        size_bytes = shape[0] * shape[1] * dtype.itemsize
        data = self._read_frame_bytes(image, size_bytes)
        decoded = _decode_frame(data, syntax, shape, dtype)
        if decoded.shape != shape:
            raise ValueError(f"the image is {decoded.shape} and its header says {shape}")
        if syntax in _JPEG_2000:
            bits = min(bits, int(get_j2k_parameters(data).get("precision", bits)))
        stored = decoded.astype(dtype, copy=False)
        # Shifting out the unused bits clears overlays, and extends the sign of 12-bit values.
        return stored << allocated - bits >> allocated - bits if bits < allocated else stored

    def _read_frame_bytes(self, image: Slice, size_bytes: int) -> bytes:
        source = image.file
        if not source.pixel_start or source.pixel_bytes < source.frame_count * size_bytes * (
            source.syntax in _NATIVE
        ):
            raise EOFError("pixel data is missing")
        # Seeking in an archive inflates the member again from its start.
        is_seekable = source.frame_count == 1 or not is_archived(str(source.path))
        if source.syntax in _NATIVE and source.syntax != uid.DeflatedExplicitVRLittleEndian and is_seekable:
            with open_file(source.path) as file:
                file.seek(source.pixel_start + image.frame * size_bytes)
                data = file.read(size_bytes)
            if len(data) < size_bytes:
                raise EOFError("the file ends early")
            return data
        if source.frame_count == 1:
            return _unpack_frames(source, size_bytes)[0]
        with self._lock:
            if source not in self._frames:
                self._frames[source] = _unpack_frames(source, size_bytes)
        return self._frames[source][image.frame]


def _decode_frame(data: bytes, syntax: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Decoders get a buffer of the size that the header promises, so a damaged frame cannot take more."""
    size_bytes = shape[0] * shape[1] * dtype.itemsize
    if syntax in _CODECS:
        # Given half a frame, the JPEG decoders fill in the remainder without an error.
        if syntax not in _JPEG_XL and _END_OF_IMAGE not in data.rstrip(b"\0")[-16:]:
            raise EOFError("the compressed image has no end")
        return _CODECS[syntax](data, out=bytearray(size_bytes))
    if syntax == uid.RLELossless:
        data = bytes(imagecodecs.dicomrle_decode(data, dtype, out=size_bytes + 8))
    elif syntax == _DEFLATED_FRAMES:
        data = inflate_bytes(data, size_bytes)
    stored = dtype.newbyteorder(">" if syntax == uid.ExplicitVRBigEndian else "<")
    return np.frombuffer(data, stored, shape[0] * shape[1]).reshape(shape)


def _unpack_frames(source: DicomFile, size_bytes: int) -> list[Any]:
    """Return every frame of a file that does not allow random access."""
    with open_file(source.path) as file:
        if source.syntax == uid.DeflatedExplicitVRLittleEndian:
            file.seek(source.body_start)
            pixels = memoryview(inflate_bytes(file.read()))[source.pixel_start :]
            return [
                pixels[frame * size_bytes : (frame + 1) * size_bytes] for frame in range(source.frame_count)
            ]
        file.seek(source.pixel_start)
        if source.syntax in _NATIVE:
            return [file.read(size_bytes) for _ in range(source.frame_count)]
        is_buffered = source.frame_count == 1 or is_archived(str(source.path))
        buffer: Any = io.BytesIO(file.read()) if is_buffered else file
        return list(generate_frames(buffer, number_of_frames=source.frame_count))


def _find_declared_padding(
    image: Slice, stored: NDArray[Any], slope: float, intercept: float
) -> NDArray[np.bool_] | None:
    keywords = [key for key in ("PixelPaddingValue", "PixelPaddingRangeLimit") if image.values.get(key)]
    limits = [image.get_integer(keyword, signed=stored.dtype.kind == "i") for keyword in keywords]
    highest_hu = max((limit * slope + intercept for limit in limits), default=PADDING_HU)
    if highest_hu <= PADDING_HU or (len(limits) == 1 and _LOWEST_AIR_HU <= highest_hu <= AIR_HU):
        return None
    padding = (stored >= min(limits)) & (stored <= max(limits))
    if highest_hu < _LOWEST_AIR_HU:
        return padding
    # Tissue can have this value too, so only what touches the frame is padding.
    framed = np.pad(padding, 1, constant_values=True).view(np.uint8)
    cv2.floodFill(framed, None, (0, 0), 2)
    return framed[1:-1, 1:-1] == 2
