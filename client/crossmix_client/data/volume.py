"""A scan in Hounsfield units, and the checks that every format shares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.rejections import RejectionReason

AIR_HU = -1000
PADDING_HU = -1500
"""No tissue or noise reads this low. Vendors fill the corners with -1500, -2048, -3024 and the like."""

MAX_VOXELS = 2000 * 512 * 512
MAX_SIDE = 4096
MAX_EXTENT_MM = 3000
MIN_AXES_DETERMINANT = 0.25
"""Of the three unit axes. Below it they are nearly coplanar."""

MAX_LOWEST_HU = -200
SCANNER_MATRICES = (512, 768, 1024)
SLAB_VOXELS = 1 << 23
SAMPLE_SIDE = 32

Affine = NDArray[np.float64]
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Converts DICOM's patient coordinates to NIfTI's, and back."""


class ScanRejectedError(CrossmixError):
    """One scan cannot be used. The message gives the cause and the remedy; callers add the scan's name."""

    def __init__(self, reason: RejectionReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class ScanRejection:
    name: str
    reason: RejectionReason
    message: str
    label: str | None = None


@dataclass(frozen=True)
class MaskFiles:
    """A lung mask that the site supplies: one label file, or one file for each lobe."""

    paths: tuple[Path, ...]
    versions: tuple[tuple[int, int], ...]
    """The size in bytes and the modification time in ns of each file."""


@dataclass(frozen=True)
class Volume:
    hu: NDArray[np.int16]
    """Indexed [slice, row, column]."""

    affine: Affine
    """From (column, row, slice) to NIfTI's RAS millimetres, so it is the NIfTI affine of `hu.T`."""

    mask_files: MaskFiles | None = None

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        """The step along each axis of `hu`."""
        return np.linalg.norm(self.affine[:3, 2::-1], axis=0)


def check_size(shape: Sequence[int]) -> None:
    if max(shape) > MAX_SIDE or math.prod(shape) > MAX_VOXELS:
        raise ScanRejectedError(
            RejectionReason.TOO_LARGE,
            f"Its {' × '.join(map(str, shape))} voxels are past the limit of 2,000 slices of 512 × 512, "
            f"or {MAX_SIDE:,} a side. Export the chest alone, or thicker slices.",
        )


def check_affine(affine: Affine, shape: Sequence[int]) -> None:
    axes = affine[:3, 2::-1]
    steps_mm = np.linalg.norm(axes, axis=0)
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= MIN_AXES_DETERMINANT * steps_mm.prod():
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            "Its spacing and orientation do not span a volume. Export it again from the PACS.",
        )
    if (extent_mm := (steps_mm * shape).max()) > MAX_EXTENT_MM:
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            f"It claims to span {extent_mm:,.0f} mm. Correct its voxel size, or export it again.",
        )


def check_hounsfield(values: NDArray[Any]) -> None:
    """Reject scaled, windowed and unshifted images: every CT holds some air or lung."""
    measured = values[values > PADDING_HU]
    if not measured.size or measured.min() > MAX_LOWEST_HU:
        raise ScanRejectedError(
            RejectionReason.NOT_HU,
            "It holds nothing near air (-1000 HU), so it is not in Hounsfield units. "
            "Export the original CT, without windowing or normalizing.",
        )


def to_hu(values: NDArray[Any]) -> NDArray[np.int16]:
    """Round to whole Hounsfield units, and replace padding with air."""
    if values.dtype != np.int16:
        values = np.nan_to_num(values.astype(np.float32), nan=AIR_HU, copy=False)
        values = np.rint(values.clip(PADDING_HU, np.iinfo(np.int16).max)).astype(np.int16)
    return np.where(values <= PADDING_HU, np.int16(AIR_HU), values)


def sample_planes(hu: NDArray[np.int16]) -> NDArray[np.int16]:
    """Return a view with 32 to 63 rows and columns of every slice. Content hashes depend on it."""
    return hu[:, :: max(1, hu.shape[1] // SAMPLE_SIDE), :: max(1, hu.shape[2] // SAMPLE_SIDE)]


def check_volume_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    """Check a file's sizes, from its fastest axis to its slowest, and return the shape of `Volume.hu`."""
    if len(sizes) < 3 or min(sizes) < 1 or math.prod(sizes[3:]) != 1:
        raise ScanRejectedError(
            RejectionReason.GEOMETRY, f"Its shape is {tuple(sizes)}. Save one 3D volume in each file."
        )
    check_size(sizes[2::-1])
    return tuple(sizes[2::-1])


def build_volume(shape: Sequence[int], affine: Affine, read_slab: Callable[[slice], NDArray[Any]]) -> Volume:
    """Check and convert the contents of a volume file.

    Args:
        read_slab: Returns a range of slices, so that a float64 copy of the whole volume is never held.
    """
    check_affine(affine, shape)
    _check_default_affine(affine, shape)
    hu = np.empty(shape, np.int16)
    slab_depth, minima = max(1, SLAB_VOXELS // hu[0].size), []
    for start in range(0, len(hu), slab_depth):
        values = read_slab(slice(start, start + slab_depth))
        hu[start : start + slab_depth] = slab = to_hu(values)
        minima.append(slab.min(where=np.abs(slab - values) < 1, initial=0))
    check_hounsfield(np.array(minima))
    return Volume(hu, affine)


def _check_default_affine(affine: Affine, shape: Sequence[int]) -> None:
    """Reject a scanner's matrix saved with an identity affine. A volume resampled to 1 mm has another."""
    is_identity = np.array_equal(np.abs(affine), np.eye(4))
    if is_identity and any(list(shape).count(side) >= 2 for side in SCANNER_MATRICES):
        size = " × ".join(map(str, shape[::-1]))
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            f"It has an identity affine, which makes it {size} mm, so its true spacing and orientation "
            "are lost. Convert it again from DICOM.",
        )
