"""Reading a lung mask that lungmask or TotalSegmentator wrote, and checking that it fits its scan."""

import math
import re
from pathlib import Path
from typing import Any, NoReturn

import nibabel as nib
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from crossmix_client.data.io.nifti import MM_PER_UNIT, check_nifti_header
from crossmix_client.data.preprocessing.body import BOUNDARY_HU
from crossmix_client.data.preprocessing.mask_files import LOBE_NAMES
from crossmix_client.data.preprocessing.morphology import Mask, Spacing, dilate_mask
from crossmix_client.data.preprocessing.resampling import Floats
from crossmix_client.data.volume import Affine, MaskFiles, ScanRejectedError, check_affine, check_size
from crossmix_common.core.rejections import RejectionReason

MAX_LUNGMASK_LABEL = 5
"""lungmask labels the two lungs, or the five lobes, from 1."""

TOTALSEGMENTATOR_LOBE_LABELS = (range(10, 15), range(13, 18))
"""In versions 2 and 1, for files that have lost the label table in their header."""

TOLERANCE_MM = 3.5
MIN_COVERED_FRACTION = 0.85
"""Of the aerated lung that the network finds. A lesion mask, or a shifted or mirrored one, covers less."""

MAX_VOLUME_RATIO = 2.5
"""Relative to the network's mask. It allows for one airless lung that the network missed."""

_LABEL_PATTERN = re.compile(rb'<Label Key="(\d+)"[^<]*<!\[CDATA\[(\w+)')


def read_supplied_mask(
    mask_files: MaskFiles, affine: Affine, hu: Floats, predicted: Mask, spacing_mm: Spacing
) -> Mask:
    """Return the supplied lungs on the grid of `hu`, or raise `ScanRejectedError`.

    Args:
        mask_files: One label file, or one file for each lobe. Their grids may differ from the scan's.
        affine: The affine of `hu`, as in `Volume`.
        predicted: The network's mask, against which the fit is checked.
    """
    aerated = predicted & (hu < BOUNDARY_HU)
    lungs = np.zeros_like(predicted)
    for path in mask_files.paths:
        labels, lobe_labels = _read_labels(path, affine, hu.shape)
        lungs |= _select_lungs(labels, lobe_labels, aerated)
    first_path = mask_files.paths[0]
    name = first_path.name if len(mask_files.paths) == 1 else f"{first_path.parent.name}/"
    if not lungs.any():
        _reject_mask(name, "has no lung voxel inside the scan")
    if aerated.any():
        covered_fraction = dilate_mask(lungs, TOLERANCE_MM, spacing_mm)[aerated].mean()
        if covered_fraction < MIN_COVERED_FRACTION:
            _reject_mask(
                name,
                f"covers {covered_fraction:.0%} of the aerated lung, under {MIN_COVERED_FRACTION:.0%}",
            )
        if (ratio := lungs.sum() / predicted.sum()) > MAX_VOLUME_RATIO:
            _reject_mask(name, f"is {ratio:.1f} times as large as the lungs")
    return lungs


def _reject_mask(name: str, problem: str, reason: RejectionReason = RejectionReason.INVALID_MASK) -> NoReturn:
    raise ScanRejectedError(
        reason,
        f"Its lung mask {name} {problem}. Segment both lungs of this scan again, with lungmask or "
        "TotalSegmentator, or rename or remove the mask to use the built-in one.",
    )


def _read_labels(path: Path, affine: Affine, shape: tuple[int, ...]) -> tuple[NDArray[Any], list[int]]:
    """Return the nearest label for each voxel of the grid, and the lobes' labels if the header names them."""
    try:
        check_nifti_header(path)
        image: Any = nib.load(path, mmap=False)
        if image.ndim < 3 or math.prod(image.shape[3:]) != 1:
            raise ScanRejectedError(RejectionReason.GEOMETRY, f"Its shape is {image.shape}, not 3D.")
        if not (image.header["sform_code"] or image.header["qform_code"]):
            raise ScanRejectedError(RejectionReason.GEOMETRY, "It has no sform or qform.")
        mask_affine = np.array(image.affine)
        mask_affine[:3] *= MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
        check_size(image.shape[:3])
        check_affine(mask_affine, image.shape[2::-1])
        labels = ndimage.affine_transform(
            np.asarray(image.dataobj).reshape(image.shape[:3]),
            np.linalg.solve(mask_affine, affine),
            output_shape=shape[::-1],
            order=0,
            mode="grid-constant",
        ).T
    except ScanRejectedError as rejection:
        _reject_mask(path.name, f"has an unusable header ({str(rejection).partition('. ')[0].rstrip('.')})")
    except MemoryError:
        raise
    except (
        Exception
    ) as error:  # nibabel and gzip raise many types; UNREADABLE is not cached, so it is retried
        _reject_mask(path.name, f"is damaged or unreadable ({error})", RejectionReason.UNREADABLE)
    if not (labels >= 0).all() or np.abs(labels - np.rint(labels)).max() > 0.01:
        _reject_mask(path.name, "holds negative or fractional values, not labels")
    table = b"".join(extension.content for extension in image.header.extensions)
    lobe_labels = [int(key) for key, name in _LABEL_PATTERN.findall(table) if name.decode() in LOBE_NAMES]
    return np.rint(labels).astype(np.int32), lobe_labels


def _select_lungs(labels: NDArray[Any], lobe_labels: list[int], aerated: Mask) -> Mask:
    if lobe_labels:
        return np.isin(labels, lobe_labels)
    labelled: Mask = labels > 0
    if labels.max() <= MAX_LUNGMASK_LABEL or labels[labelled].min() == labels.max():
        return labelled
    candidates = (np.isin(labels, version_labels) for version_labels in TOTALSEGMENTATOR_LOBE_LABELS)
    return max(candidates, key=lambda candidate: np.count_nonzero(candidate & aerated))
