"""The lung mask on a scan's own voxels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from crossmix_client.data.io.nifti import check_nifti_name, write_nifti
from crossmix_client.data.parallel import serial_blas
from crossmix_client.data.preprocessing.resampling import (
    FULL_BOX,
    compute_resampled_affine,
    is_axis_aligned,
    linear_kernel,
    permute_axes,
    reorient_volume,
    resample_volume,
)
from crossmix_client.data.preprocessing.segmentation import LATEST_MASK_VERSION, segment_lungs
from crossmix_client.data.volume import Volume
from crossmix_common.core.errors import CrossmixError

_MAX_OBLIQUE_SHAPE = (192, 192, 192)
_SLAB_SLICE_COUNT = 32


@serial_blas
def compute_native_mask(volume: Volume, mask_version: int = LATEST_MASK_VERSION) -> NDArray[np.int16]:
    """Return 1 in the lungs and 0 elsewhere, indexed like `volume.hu`, or raise `ScanRejectedError`."""
    upright = reorient_volume(volume, _MAX_OBLIQUE_SHAPE)
    logits = segment_lungs(upright, mask_version).logits
    mask = np.zeros(volume.hu.shape, np.int16)
    permuted = permute_axes(Volume(mask, volume.affine))  # its array is a view of `mask`
    if is_axis_aligned(permuted):
        for start in range(0, len(permuted.hu), _SLAB_SLICE_COUNT):
            slab, box = permuted.hu[start : start + _SLAB_SLICE_COUNT], FULL_BOX.copy()
            box[0] = np.array([start, start + len(slab)]) / len(permuted.hu)
            slab[:] = resample_volume(logits, slab.shape, box, linear_kernel) > 0
    else:
        matrix = np.linalg.solve(compute_resampled_affine(upright, logits.shape), volume.affine)
        mask[:] = (
            ndimage.affine_transform(
                logits.T, matrix, output_shape=mask.shape[::-1], order=1, mode="nearest"
            ).T
            > 0
        )
    return mask


def write_lung_mask(volume: Volume, mask_path: Path, protected_paths: Sequence[Path] = ()) -> None:
    """Write the lung mask as NIfTI, on the voxels of `volume`.

    Args:
        protected_paths: Files that `mask_path` must not overwrite, besides a supplied mask.
    """
    check_nifti_name(mask_path)
    supplied_paths = volume.mask_files.paths if volume.mask_files else ()
    if mask_path.resolve() in {path.resolve() for path in (*protected_paths, *supplied_paths)}:
        raise CrossmixError(
            f"--mask {mask_path} would overwrite the scan, its supplied mask or OUT. Choose another path."
        )
    write_nifti(Volume(compute_native_mask(volume), volume.affine), mask_path)
