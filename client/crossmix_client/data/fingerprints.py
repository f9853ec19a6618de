"""Recognizing a scan by its voxels: a hash for exact copies, and a signature for resampled ones."""

import hashlib
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.preprocessing.resampling import linear_kernel, permute_axes, resample_volume
from crossmix_client.data.volume import Volume, sample_planes

THUMBNAIL_SHAPE = (8, 8, 12)
TEXTURE_SHAPE = (16, 32, 48)
MIN_SOURCE_SHAPE = (8, 32, 32)
"""On coarser voxels, outlines dominate, and similar patients cannot be told from copies."""

MIN_BODY_HU = -960
CLIPPING_MARGIN_HU = 30
UNIFORM_FRACTION = 0.3
"""Texture is kept in this most uniform fraction of the body. Organ outlines are alike in all patients."""

MAX_RELATIVE_ERROR = 0.2
"""The RMS difference between the thumbnails of copies, relative to their standard deviation."""

MIN_TEXTURE_CORRELATIONS = (0.47, 0.77)
"""At no error and at `MAX_RELATIVE_ERROR`. Smooth scans of similar patients correlate up to about 0.55."""

MIN_SHARED_CELLS = 64
_INT8_SCALE = 127


class Signature(NamedTuple):
    thumbnail: bytes
    """int16 HU on `THUMBNAIL_SHAPE`."""

    texture: bytes
    """int8: each cell's deviation from its neighbours, relative to their range. Zero at edges and in air."""

    def get_thumbnail(self) -> NDArray[np.float32]:
        return np.frombuffer(self.thumbnail, np.int16).astype(np.float32)


def compute_content_hash(volume: Volume) -> str:
    """Hash the voxels, whatever the file format, header or storage order.

    Privacy ledgers and erasure lists store the result, so the definition is fixed. It covers a sample of
    each slice, and the sum of all its voxels.
    """
    hu = permute_axes(volume).hu
    digest = hashlib.sha256(repr(hu.shape).encode())
    digest.update(sample_planes(hu).astype("<i2", order="C").data)
    digest.update(hu.sum(axis=(1, 2), dtype=np.int64).astype("<i8").data)
    return digest.hexdigest()


def compute_signature(volume: Volume, prepared_hu: NDArray[np.int16], max_hu: int | None) -> Signature:
    """Describe a scan. Only signatures from the same preparation are comparable.

    Args:
        prepared_hu: Used unless its grid is too coarse, since a box around the lungs undoes any cropping.
        max_hu: The value at which `prepared_hu` was clipped. Tissue near it has lost its texture.
    """
    source_hu = permute_axes(volume).hu
    is_grid_fine = np.greater_equal(prepared_hu.shape, TEXTURE_SHAPE).all()
    hu = np.rint(resample_volume(prepared_hu if is_grid_fine else source_hu, TEXTURE_SHAPE))
    thumbnail = resample_volume(hu, THUMBNAIL_SHAPE, kernel=linear_kernel)
    channels = np.ascontiguousarray(hu.transpose(1, 2, 0))
    local_range, wide_range = (
        cv2.morphologyEx(channels, cv2.MORPH_GRADIENT, np.ones((size, size), np.uint8)) for size in (3, 5)
    )
    deviation = channels - cv2.blur(channels, (3, 3))
    is_textured = (local_range > 0) & (channels > MIN_BODY_HU)
    if max_hu is not None and is_grid_fine:
        is_textured &= channels < max_hu - CLIPPING_MARGIN_HU
    is_textured &= np.greater_equal(source_hu.shape, MIN_SOURCE_SHAPE).all()
    if is_textured.any():
        is_textured &= wide_range <= np.quantile(wide_range[is_textured], UNIFORM_FRACTION)
    texture = np.rint(_INT8_SCALE * is_textured * deviation / local_range.clip(1)).astype(np.int8)
    return Signature(np.rint(thumbnail).astype(np.int16).tobytes(), texture[::2, ::2].tobytes())


def is_near_duplicate(first: Signature, second: Signature) -> bool:
    """Whether two scans have the same anatomy in the same position, and the same fine texture."""
    thumbnail = first.get_thumbnail()
    error = (thumbnail - second.get_thumbnail()).std() / max(thumbnail.std(), 1)
    if error > MAX_RELATIVE_ERROR:
        return False
    min_correlation = np.interp(error, (0, MAX_RELATIVE_ERROR), MIN_TEXTURE_CORRELATIONS)
    textures = np.frombuffer(first.texture + second.texture, np.int8).reshape(2, -1)
    a, b = textures[:, textures.all(axis=0)].astype(np.float64)
    return len(a) >= MIN_SHARED_CELLS and bool(a @ b >= min_correlation * np.sqrt((a @ a) * (b @ b)))


def measure_offset_hu(first: Signature, second: Signature) -> float:
    """Return the median difference within the body. Resampling and compression leave it at zero."""
    thumbnail = first.get_thumbnail()
    differences = (thumbnail - second.get_thumbnail())[thumbnail >= min(MIN_BODY_HU, thumbnail.max())]
    return abs(float(np.median(differences)))
