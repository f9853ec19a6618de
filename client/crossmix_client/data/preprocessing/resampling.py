"""Reorientation of a volume to the patient's axes, and resampling of a box of it onto a grid."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from crossmix_client.data.parallel import map_parallel
from crossmix_client.data.volume import AIR_HU, LPS, Affine, Volume

HU_RANGE = (-1024, 3071)
ALIGNED_MM = 0.5
"""A volume counts as parallel to the patient's axes if no corner is displaced by more than this."""

Floats = NDArray[np.float32]
Box = NDArray[np.float64]
"""Start and end along z, y and x, as fractions of the volume's extent."""

FULL_BOX: Box = np.array([[0.0, 1.0]] * 3)
Kernel = Callable[[NDArray[np.float64]], NDArray[np.float64]]

_BAND_ROW_COUNT = 8
_SLAB_VOXEL_COUNT = 1 << 19


def lanczos_kernel(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return Lanczos-3 weights. Unlike linear interpolation, their blur hardly depends on the voxel size."""
    weights, near = np.zeros_like(distance), distance < 3
    weights[near] = np.sinc(distance[near]) * np.sinc(distance[near] / 3)
    return weights


def linear_kernel(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.maximum(1 - distance, 0)


def resample_volume(
    values: NDArray[Any], shape: Sequence[int], box: Box = FULL_BOX, kernel: Kernel = lanczos_kernel
) -> Floats:
    """Sample `box` on a grid of `shape`, anti-aliased. Values are first clipped to `HU_RANGE`."""
    if box is FULL_BOX and values.shape == tuple(shape):
        return values.astype(np.float32, order="C").clip(*HU_RANGE)
    (z, slices), (y, rows), (x, columns) = (
        _compute_weights(size, count, span, kernel)
        for size, count, span in zip(values.shape, shape, box, strict=True)
    )
    values = values[slices, rows, columns]
    y_bands, x_bands = (
        _split_bands(y),
        [(weights.T.copy(), used, band) for weights, used, band in _split_bands(x, 2 * _BAND_ROW_COUNT)],
    )
    planes = np.empty((len(values), *shape[1:]), np.float32)
    depth = max(
        1, _SLAB_VOXEL_COUNT // max(values[0].size, planes[0].size)
    )  # slabs stay in the processor's cache

    def resample_slab(start: int) -> None:
        slab = values[start : start + depth].astype(np.float32, order="C")
        slab.clip(*HU_RANGE, out=slab)
        narrow = np.empty((len(slab), shape[1], slab.shape[2]), np.float32)
        for weights, used, band in y_bands:
            np.matmul(weights, slab[:, used], out=narrow[:, band])
        lines, result = narrow.reshape(-1, slab.shape[2]), planes[start : start + depth].reshape(-1, shape[2])
        for weights, used, band in x_bands:
            np.matmul(lines[:, used], weights, out=result[:, band])

    list(map_parallel(resample_slab, range(0, len(values), depth)))
    flat, grid = planes.reshape(len(planes), -1), np.empty((shape[0], planes[0].size), np.float32)
    for weights, used, band in _split_bands(z):
        np.matmul(weights, flat[used], out=grid[band])
    return grid.reshape(shape)


def compute_resampled_affine(volume: Volume, shape: Sequence[int], box: Box = FULL_BOX) -> Affine:
    """Return the affine of `resample_volume(volume.hu, shape, box)`."""
    start, end = box.T * volume.hu.shape
    step = (end - start) / shape
    grid = np.diag([*step[::-1], 1])
    grid[:3, 3] = (start + step / 2 - 0.5)[::-1]
    return volume.affine @ grid


def reorient_volume(volume: Volume, max_shape: Sequence[int]) -> Volume:
    """Return `volume` upright: with axes that run to the head, the back and the patient's left.

    An oblique or tilted volume has to be interpolated, so it is first downsampled to at most `max_shape`.
    """
    volume = permute_axes(volume)
    if is_axis_aligned(volume):
        return volume
    return _align_with_axes(volume, np.minimum(volume.hu.shape, max_shape).tolist())


def permute_axes(volume: Volume) -> Volume:
    """Return a view of `volume` whose axes are transposed and flipped to the nearest upright orientation."""
    orientation = orientations.io_orientation(LPS @ volume.affine)
    return replace(
        volume,
        hu=orientations.apply_orientation(volume.hu.T, orientation).T,
        affine=volume.affine @ orientations.inv_ornt_aff(orientation, volume.hu.shape[::-1]),
    )


def is_axis_aligned(volume: Volume) -> bool:
    """Return whether the result of `permute_axes` is upright within `ALIGNED_MM`."""
    axes = volume.affine[:3, :3]
    return bool(np.abs((axes - np.diag(axes.diagonal())) * volume.hu.shape[::-1]).max() <= ALIGNED_MM)


def _align_with_axes(volume: Volume, shape: Sequence[int]) -> Volume:
    from scipy import ndimage

    source = LPS @ compute_resampled_affine(volume, shape)
    corners_mm = [source @ [*corner, 1] for corner in itertools.product(*((0, n - 1) for n in shape[::-1]))]
    low_mm, high_mm = np.min(corners_mm, axis=0)[:3], np.max(corners_mm, axis=0)[:3]
    # Capped, because rotating a long, thin volume multiplies its bounding box.
    counts = np.minimum((high_mm - low_mm) / source.diagonal()[:3].clip(1e-3) + 1, 2 * np.array(shape[::-1]))
    counts = np.rint(counts).astype(int).clip(2)
    target = np.diag([*((high_mm - low_mm).clip(1e-3) / (counts - 1)), 1])
    target[:3, 3] = low_mm
    hu = ndimage.affine_transform(
        resample_volume(volume.hu, shape).T,
        np.linalg.solve(source, target),
        output_shape=tuple(counts),
        output=np.int16,
        order=1,
        mode="grid-constant",
        cval=AIR_HU,
    )
    return replace(volume, hu=hu.T, affine=LPS @ target)


def _compute_weights(
    size: int, count: int, span: NDArray[np.float64], kernel: Kernel
) -> tuple[Floats, slice]:
    start, end = span * size
    step = (end - start) / count
    centers = start + (np.arange(count) + 0.5) * step - 0.5
    weights = kernel(np.abs(np.arange(size) - centers.clip(0, size - 1)[:, None]) / max(step, 1))
    return _trim_zero_columns((weights / weights.sum(axis=1, keepdims=True)).astype(np.float32))


def _split_bands(weights: Floats, size: int = _BAND_ROW_COUNT) -> list[tuple[Floats, slice, slice]]:
    """Split the banded matrix `weights` into dense blocks of `size` rows, which multiply faster."""
    bands = (slice(start, start + size) for start in range(0, len(weights), size))
    return [(*_trim_zero_columns(weights[band]), band) for band in bands]


def _trim_zero_columns(weights: Floats) -> tuple[Floats, slice]:
    columns = np.flatnonzero(weights.any(axis=0))
    used = slice(columns[0], columns[-1] + 1)
    return np.ascontiguousarray(weights[:, used]), used
