"""Preprocessing of a volume into the classifier's input grid and lung mask."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.anatomy import check_anatomy, check_chest_values
from crossmix_client.data.parallel import map_parallel, serial_blas
from crossmix_client.data.preprocessing.cropping import (
    find_body_box,
    find_bounding_box,
    find_outside_voxels,
    resize_box,
)
from crossmix_client.data.preprocessing.morphology import dilate_mask
from crossmix_client.data.preprocessing.resampling import (
    FULL_BOX,
    HU_RANGE,
    Box,
    compute_resampled_affine,
    linear_kernel,
    reorient_volume,
    resample_volume,
)
from crossmix_client.data.preprocessing.segmentation import segment_lungs
from crossmix_client.data.reader import read_volume
from crossmix_client.data.scan import Scan
from crossmix_client.data.volume import AIR_HU, Affine, ScanRejectedError, Volume
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.rejections import RejectionReason

SKIN_MM = 6.0


@dataclass(frozen=True)
class PreparedScan:
    hu: NDArray[np.int16]
    """[z, y, x], running to the head, the back and the patient's left. Not masked by the lungs."""

    mask: NDArray[np.uint8]
    """The fraction of each voxel that is lung, from 0 to 255."""

    affine: Affine
    """The grid's position in the patient, as in `Volume`."""

    @property
    def extent_mm(self) -> NDArray[np.float64]:
        """The size of the grid along z, y and x."""
        return Volume(self.hu, self.affine).spacing_mm * self.hu.shape


@serial_blas
def prepare_scan(volume: Volume, preparation: PreprocessingConfig) -> PreparedScan:
    """Resample `volume` to `preparation.shape`, around the lungs if masked, or raise `ScanRejectedError`."""
    if min(volume.hu.shape) < 2:
        raise ScanRejectedError(
            RejectionReason.GEOMETRY, "It is a single slice. Export the whole series, and give its directory."
        )
    shape = preparation.shape
    volume = reorient_volume(volume, max_shape=[max(2 * side, 128) for side in shape])
    if preparation.lung_mask:
        check_chest_values(volume)
        segmentation = segment_lungs(volume, preparation.mask_version)
        check_anatomy(volume, segmentation)
        lungs, spacing_mm = segmentation.lungs, segmentation.spacing_mm / segmentation.body_scale
        box = _select_box(volume, preparation, find_bounding_box(lungs, spacing_mm))
        clipped = volume.hu if preparation.max_hu is None else np.minimum(volume.hu, preparation.max_hu)
        hu = resample_volume(clipped, shape, box)
        hu -= AIR_HU
        hu *= resample_volume(dilate_mask(segmentation.body, SKIN_MM, spacing_mm), shape, box, linear_kernel)
        hu += AIR_HU
        fraction = resample_volume(lungs.view(np.uint8) * np.uint8(255), shape, box, linear_kernel)
        mask = np.rint(fraction, out=fraction).astype(np.uint8)
    else:
        box = _select_box(volume, preparation, FULL_BOX)
        hu, mask = resample_volume(volume.hu, shape, box), np.full(shape, 255, np.uint8)
    if preparation.spacing_mm:
        outside = find_outside_voxels(box, shape)
        hu[outside], mask[outside] = AIR_HU, 0
    np.rint(hu.clip(*HU_RANGE, out=hu), out=hu)
    return PreparedScan(hu.astype(np.int16), mask, compute_resampled_affine(volume, shape, box))


def prepare_scans(
    scans: Iterable[Scan], preparation: PreprocessingConfig
) -> Iterator[tuple[Scan, PreparedScan | ScanRejectedError]]:
    """Prepare scans in parallel and yield them in order. A rejected scan does not stop the others."""

    def try_prepare(scan: Scan) -> tuple[Scan, PreparedScan | ScanRejectedError]:
        try:
            return scan, prepare_scan(read_volume(scan), preparation)
        except ScanRejectedError as rejection:
            # A new exception, because the traceback would keep the volume alive.
            return scan, ScanRejectedError(rejection.reason, str(rejection))

    return map_parallel(try_prepare, scans)


def _select_box(volume: Volume, preparation: PreprocessingConfig, automatic_box: Box) -> Box:
    if preparation.crop == "body":
        box = find_body_box(volume)
    else:
        box = automatic_box if preparation.crop == "auto" else FULL_BOX
    return (
        resize_box(box, volume, preparation.shape, preparation.spacing_mm) if preparation.spacing_mm else box
    )
