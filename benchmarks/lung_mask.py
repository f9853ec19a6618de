"""Measure the lung mask on real chests: inserted consolidation, dependence on the scanner, and CPU time.

    python benchmarks/lung_mask.py SCAN... [--kernels SHARP SOFT] [--mask-version N]

Each SCAN is a chest with aerated lungs, or a directory of them. Consolidation of 30 HU is inserted up to the
pleura, within a threshold-based reference mask. The table gives the mean and the worst over the chests of:

    kept      the fraction of the lesion that lies inside the mask
    growth    the volume that the mask gains outside the lesion, relative to the mask of the unchanged chest
    Dice      between the masks of the unchanged chest and of the same chest from a simulated scanner
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.parallel import serial_blas
from crossmix_client.data.preprocessing.mask_export import compute_native_mask
from crossmix_client.data.preprocessing.morphology import Mask, close_mask, dilate_mask
from crossmix_client.data.preprocessing.resampling import (
    compute_resampled_affine,
    reorient_volume,
    resample_volume,
)
from crossmix_client.data.preprocessing.segmentation import LATEST_MASK_VERSION, segment_lungs
from crossmix_client.data.reader import read_volume
from crossmix_client.data.single_scan import read_single_scan
from crossmix_client.data.volume import Volume

MIN_SPACING_MM = 1.4
MAX_OBLIQUE_SHAPE = (256, 256, 256)
AERATED_HU = -500
CONSOLIDATION_HU = 30
RIM_MM = 3.0


def shrink_volume(volume: Volume) -> Volume:
    extent_mm = volume.spacing_mm * volume.hu.shape
    shape = np.minimum(volume.hu.shape, np.rint(extent_mm / MIN_SPACING_MM)).astype(int).tolist()
    hu = np.rint(resample_volume(volume.hu, shape)).astype(np.int16)
    return Volume(hu, compute_resampled_affine(volume, shape))


def iter_lesion_regions(lungs: Mask, spacing_mm: NDArray[np.float64]) -> Iterator[tuple[str, Mask]]:
    """Yield half-spaces that hold a given fraction of one lung or of both."""
    z, y, x = (
        axis * step_mm for axis, step_mm in zip(np.indices(lungs.shape, sparse=True), spacing_mm, strict=True)
    )
    is_right = x < np.broadcast_to(x, lungs.shape)[lungs].mean()
    for name, side, depth_mm, fraction in [
        ("right upper lobe", is_right, z, 0.3),
        ("left upper lobe", ~is_right, 0.7 * z - y, 0.45),
        ("right lower lobe", is_right, y - 0.7 * z, 0.45),
        ("left lower lobe", ~is_right, y - 0.7 * z, 0.45),
        ("dependent, both lungs", np.True_, y, 0.4),
    ]:
        depth_mm = np.broadcast_to(depth_mm, lungs.shape)
        yield name, side & (depth_mm > np.quantile(depth_mm[lungs & side], 1 - fraction))


def iter_scanner_variants(volume: Volume) -> Iterator[tuple[str, NDArray[np.floating]]]:
    hu = volume.hu.astype(np.float32)
    yield "noise of 100 HU", hu + np.random.default_rng(0).normal(0, 100, hu.shape)
    yield "offset of 25 HU", hu + 25
    yield "blur of 1.5 mm in plane", ndimage.gaussian_filter(hu, np.array([0, 1.5, 1.5]) / volume.spacing_mm)
    yield "blur of 4 mm along z", ndimage.gaussian_filter1d(hu, 4 / volume.spacing_mm[0], axis=0)


def compute_dice(first: Mask, second: Mask) -> float:
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def measure_chest(volume: Volume, mask_version: int) -> Iterator[tuple[str, float]]:
    with serial_blas:
        start_time = time.process_time()
        segment_lungs(volume, mask_version)
        yield "CPU seconds", time.process_time() - start_time
    volume = shrink_volume(volume)

    def compute_mask(hu: NDArray[np.number], version: int = mask_version) -> Mask:
        return compute_native_mask(Volume(np.rint(hu).astype(np.int16), volume.affine), version) > 0

    baseline = compute_mask(volume.hu)
    aerated = compute_mask(volume.hu, 2) & (volume.hu < AERATED_HU)
    lungs = close_mask(aerated, RIM_MM, volume.spacing_mm)
    yield "Dice, threshold-based reference", compute_dice(baseline, lungs)
    # The partial-volume rim is filled too, in thick slices as well, so that no seam marks the pleura.
    rim_spacing_mm = np.minimum(volume.spacing_mm, RIM_MM)
    fillable = dilate_mask(lungs, RIM_MM, rim_spacing_mm) & (volume.hu < CONSOLIDATION_HU - 60)
    texture = np.random.default_rng(0).normal(CONSOLIDATION_HU, 12, lungs.shape).clip(max=volume.hu.max())
    for name, region in iter_lesion_regions(lungs, volume.spacing_mm):
        mask, lesion = compute_mask(np.where(fillable & region, texture, volume.hu)), lungs & region
        yield f"kept, {name}", mask[lesion].mean()
        yield f"growth, {name}", (mask & ~baseline & ~lesion).sum() / baseline.sum()
    for name, hu in iter_scanner_variants(volume):
        yield f"Dice, {name}", compute_dice(baseline, compute_mask(hu))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scan_paths", metavar="SCAN", type=Path, nargs="+")
    parser.add_argument(
        "--kernels", type=Path, nargs=2, help="one acquisition, reconstructed with two kernels"
    )
    parser.add_argument("--mask-version", type=int, default=LATEST_MASK_VERSION)
    arguments = parser.parse_args()
    results = defaultdict(list)
    for scan in (scan for path in arguments.scan_paths for scan in find_scans(path).scans):
        volume = reorient_volume(read_volume(scan), MAX_OBLIQUE_SHAPE)
        for name, value in measure_chest(volume, arguments.mask_version):
            results[name].append(value)
    if arguments.kernels:
        masks = (
            compute_native_mask(read_single_scan(path), arguments.mask_version) > 0
            for path in arguments.kernels
        )
        results["Dice, two kernels"].append(compute_dice(*masks))
    print("| Measure | Chests | Mean | Worst |\n|---|---|---|---|")
    for name, values in sorted(results.items()):
        worst = min(values) if name.startswith(("kept", "Dice")) else max(values)
        print(f"| {name} | {len(values)} | {np.mean(values):.3f} | {worst:.3f} |")


if __name__ == "__main__":
    main()
