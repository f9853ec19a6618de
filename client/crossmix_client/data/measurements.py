"""Measurements of a prepared scan that show what anatomy it holds, and depend little on the scanner."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossmix_client.data.preprocessing.pipeline import PreparedScan
from crossmix_client.data.volume import AIR_HU
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.models.profile import Measurement

if TYPE_CHECKING:
    from crossmix_client.data.dataset import Dataset

TISSUE_MIN_HU, GAS_MAX_HU = -300, -400
GAS_FLOOR_ML = 250
"""Sinuses and bowel hold about this much or less, and differences below it say nothing about the anatomy."""

MIN_LUNG_ML = 750
"""Without a lung mask, less enclosed gas than this is not measured as lungs."""

TAIL_FRACTION = 0.01
"""Of the lungs' volume at each end of an axis. Their size ignores it, and with it any stray gas."""

CONTRAST_PERCENTILES = (5, 50, 95)
"""Contrast is the larger step between these. Vessels give the upper, and air in consolidation the lower."""

MIN_INTERIOR_VOXELS = 20
SCAN_SIZES = (Measurement.SCAN_HEIGHT, Measurement.SCAN_DEPTH, Measurement.SCAN_WIDTH)
LUNG_SIZES = (Measurement.LUNG_HEIGHT, Measurement.LUNG_DEPTH, Measurement.LUNG_WIDTH)


def measure_scan(
    hu: NDArray[np.int16], mask: NDArray[np.uint8] | None, extent_mm: ArrayLike
) -> dict[Measurement, float]:
    """Return the measurements that apply to the scan. Each is at least 1.

    Args:
        hu: The prepared scan, [z, y, x].
        mask: Its lung fraction from 0 to 255. If None, gas that tissue encloses stands in for the lungs.
        extent_mm: The size of the grid along z, y and x.
    """
    sizes_mm = np.asarray(extent_mm, float)
    spacing_mm = sizes_mm / hu.shape
    if mask is not None:
        values = _measure_lungs(hu, mask > np.iinfo(np.uint8).max // 2, spacing_mm)
    else:
        gas = _find_enclosed_gas(hu)
        gas_ml = gas.sum() * spacing_mm.prod() / 1000
        values = dict(zip(SCAN_SIZES, sizes_mm, strict=True))
        values[Measurement.GAS_VOLUME] = max(gas_ml, GAS_FLOOR_ML)
        if gas_ml >= MIN_LUNG_ML:
            values |= _measure_lungs(hu, gas, spacing_mm)
    return {name: max(float(value), 1.0) for name, value in values.items()}


def measure_prepared_scan(scan: PreparedScan, preparation: PreprocessingConfig) -> dict[Measurement, float]:
    """Run `measure_scan` on a scan that was prepared with `preparation`."""
    return measure_scan(scan.hu, scan.mask if preparation.lung_mask else None, scan.extent_mm)


def measure_cached_scan(dataset: "Dataset", index: int) -> dict[Measurement, float]:
    """Run `measure_scan` on record `index` of `dataset`."""
    (hu,), (mask,) = dataset.read([index])
    extent_mm = dataset.entries[index].read_extent_mm()
    return measure_scan(hu, mask if dataset.preparation.lung_mask else None, extent_mm)


def _find_enclosed_gas(hu: NDArray[np.int16]) -> NDArray[np.bool_]:
    """Gas with tissue in front, behind and on both sides, within its slice."""
    tissue, gas = hu > TISSUE_MIN_HU, hu < GAS_MAX_HU
    for axis in (1, 2):
        gas &= np.logical_or.accumulate(tissue, axis)
        gas &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
    return gas


def _measure_lungs(
    hu: NDArray[np.int16], lungs: NDArray[np.bool_], spacing_mm: NDArray[np.float64]
) -> dict[Measurement, float]:
    if not lungs.any():
        return {}
    values, interior = {}, lungs.copy()
    for axis, name in enumerate(LUNG_SIZES):
        cumulative = np.append(0, np.moveaxis(lungs, axis, 0).sum((1, 2)).cumsum())
        start, end = np.interp(
            [TAIL_FRACTION, 1 - TAIL_FRACTION], cumulative / cumulative[-1], np.arange(len(cumulative))
        )
        values[name] = (end - start) * spacing_mm[axis]
        interior &= np.roll(interior, 1, axis) & np.roll(interior, -1, axis)
    # Boundary voxels mix in the chest wall, which would give an empty cavity the contrast of vessels.
    if interior.sum() >= MIN_INTERIOR_VOXELS:
        low, median, high = np.percentile(hu[interior], CONTRAST_PERCENTILES)
        values[Measurement.LUNG_DENSITY] = median - AIR_HU
        values[Measurement.LUNG_CONTRAST] = max(high - median, median - low)
    return values
