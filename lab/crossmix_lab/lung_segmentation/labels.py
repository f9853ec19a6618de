"""Model-labelled training volumes: threshold-based lung masks of public chests, with auxiliary channels.

python -m crossmix_lab.lung_segmentation.labels chests.npz SCAN...
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from crossmix_client.data.preprocessing.body import BOUNDARY_HU, find_body
from crossmix_client.data.preprocessing.morphology import Mask, Spacing, close_mask, dilate_mask, erode_mask
from crossmix_client.data.preprocessing.resampling import reorient_volume, resample_volume
from crossmix_client.data.single_scan import read_single_scan
from crossmix_client.data.volume import AIR_HU
from crossmix_lab.lung_segmentation.sources import CHEST_SPACING_MM

SPACING_MM = np.array(CHEST_SPACING_MM)
SEED_HU = -700
"""Below this level, the tracheal wall and the diaphragm separate the lungs from other gas."""

MAX_AIRWAY_AREA_MM2 = 800
MAX_AIRWAY_OFFSET_MM = 45
VESSEL_RADIUS_MM = 7.0
OPACITY_RADIUS_MM = 25.0
ABDOMEN_SLICE_COUNT = 80
FAT_HU = -90
BONE_HU = 180
BOWEL_GAS_HU = -930

DISEASED_REGIONS = {
    "LIDC-IDRI-0295": ((0.35, 0.65), (0.5, 0.85), (0.0, 0.3)),
    "LIDC-IDRI-0314": ((0.55, 0.95), (0.3, 0.75), (0.2, 0.5)),
    "Lung_Dx-A0001": ((0.55, 0.95), (0.45, 0.8), (0.53, 0.8)),
    "RIDER-1129164940": ((0.55, 0.9), (0.5, 0.88), (0.1, 0.42)),
    "TCGA-17-Z011": ((0.15, 0.7), (0.45, 0.85), (0.1, 0.48)),
}
"""Boxes with real opacities at the pleura, as (z, y, x) fractions. The loss ignores their airless voxels."""


def select_large_components(mask: Mask, min_fraction: float) -> Mask:
    labels, _ = ndimage.label(mask)
    sizes = np.bincount(labels[mask], minlength=1)
    return np.asarray((sizes >= min_fraction * sizes.max())[labels] & mask)


def find_airways(gas: Mask, midline_index: float) -> Mask:
    """Return the trachea and main bronchi: the largest stack of small in-plane regions near the midline."""
    candidates = np.zeros_like(gas)
    for plane, selected in zip(gas, candidates, strict=True):
        labels, _ = ndimage.label(plane)
        sizes = np.bincount(labels.ravel())
        columns = np.bincount(labels.ravel(), np.indices(plane.shape)[1].ravel()) / sizes
        is_central = np.abs(columns - midline_index) * SPACING_MM[2] < MAX_AIRWAY_OFFSET_MM
        selected[:] = (is_central & (sizes * SPACING_MM[1:].prod() < MAX_AIRWAY_AREA_MM2))[labels] & plane
    return select_large_components(candidates, 1)


def compute_distance_mm(mask: Mask, spacing_mm: Spacing = SPACING_MM) -> NDArray[np.float64]:
    return np.asarray(ndimage.distance_transform_edt(~mask, spacing_mm))


def compute_signed_distance_mm(mask: Mask, spacing_mm: Spacing) -> NDArray[np.float64]:
    """Return the distance to the surface of `mask`, which is negative inside it."""
    half_voxel_mm = spacing_mm.min() / 2
    inside_mm, outside_mm = compute_distance_mm(~mask, spacing_mm), compute_distance_mm(mask, spacing_mm)
    return np.where(mask, half_voxel_mm - inside_mm, outside_mm - half_voxel_mm)


def find_bowel_gas(hu: NDArray[np.float32], gas: Mask) -> Mask:
    """Return the gas pockets that erosion separates from the lungs and that are darker than lung."""
    cores = erode_mask(gas, 4, SPACING_MM)
    pockets = cores & ~select_large_components(cores, 0.1)
    labels, count = ndimage.label(pockets)
    return np.asarray((ndimage.mean(hu, labels, np.arange(count + 1)) < BOWEL_GAS_HU)[labels] & pockets)


def label_aerated_lungs(hu: NDArray[np.float32], body: Mask) -> list[Mask]:
    """Return the aerated part of each lung."""
    gas = (hu < SEED_HU) & body
    midline_index = float(np.nonzero(gas)[2].mean())
    other_gas = find_airways(gas, midline_index) | (dilate_mask(find_bowel_gas(hu, gas), 5, SPACING_MM) & gas)
    seeds = select_large_components(gas & ~dilate_mask(other_gas, 3, SPACING_MM), 0.1)
    allowed = (
        (hu < BOUNDARY_HU) & body & (compute_distance_mm(seeds) < compute_distance_mm(other_gas).clip(0, 20))
    )
    aerated = ndimage.binary_propagation(seeds, mask=allowed)
    solid = close_mask(aerated, 3, SPACING_MM)
    for radius_mm in range(3, 30, 2):  # erode until the junction lines between the lungs break
        cores, count = ndimage.label(select_large_components(erode_mask(solid, radius_mm, SPACING_MM), 0.1))
        if count >= 2:
            break
    nearest = ndimage.distance_transform_edt(
        cores == 0, SPACING_MM, return_distances=False, return_indices=True
    )
    return [aerated & (cores[tuple(nearest)] == index + 1) for index in range(count)]


def label_lungs(hu: NDArray[np.float32], body: Mask, diseased: Mask) -> Mask:
    """Return the lungs with their vessels. Each is closed separately, which excludes the mediastinum."""
    lungs = np.zeros_like(body)
    for lung in label_aerated_lungs(hu, body):
        lungs |= ndimage.binary_fill_holes(close_mask(lung, VESSEL_RADIUS_MM, SPACING_MM))
        lungs |= close_mask(lung, OPACITY_RADIUS_MM, SPACING_MM) & diseased
    return lungs


def build_training_volume(path: Path) -> NDArray[np.int16]:
    """Return one chest, extended by a synthetic abdomen, in the channel layout of `sources.Source`."""
    volume = reorient_volume(read_single_scan(path), [256] * 3)
    hu = resample_volume(
        volume.hu, np.rint(volume.spacing_mm * volume.hu.shape / SPACING_MM).astype(int).tolist()
    )
    body, diseased = find_body(hu, SPACING_MM), np.zeros(hu.shape, bool)
    if box := DISEASED_REGIONS.get(path.name.removesuffix(".nii.gz")):
        diseased[
            tuple(
                slice(*np.rint(np.multiply(span, n)).astype(int))
                for span, n in zip(box, hu.shape, strict=True)
            )
        ] = True
    lungs = label_lungs(hu, body, diseased)
    ignored = diseased & ~lungs & (hu < BONE_HU) & (compute_distance_mm(lungs) < 40)

    # The abdomen repeats the lowest slices, mirrored, with fat in place of the costophrenic recesses.
    lowest = np.where(dilate_mask(lungs, 5, SPACING_MM) & (hu < FAT_HU), FAT_HU, hu)[:6]
    below, around = ((ABDOMEN_SLICE_COUNT, 0), (0, 0), (0, 0)), ((0, 0), (14, 14), (14, 14))
    hu = np.concatenate([np.pad(lowest, below, "reflect")[:ABDOMEN_SLICE_COUNT], hu])
    body = np.concatenate([np.pad(body[:6], below, "reflect")[:ABDOMEN_SLICE_COUNT], body])
    hu, body = np.pad(hu, around, constant_values=AIR_HU), np.pad(body, around)
    lungs, ignored = (np.pad(np.pad(mask, below), around) for mask in (lungs, ignored))

    lung_distance_mm = compute_signed_distance_mm(lungs, SPACING_MM)
    skin_distance_mm = np.stack([compute_signed_distance_mm(plane, SPACING_MM[1:]) for plane in body])
    is_basal = np.arange(len(hu)) < lungs.sum(axis=(1, 2)).argmax() - 8
    abdomen = (
        (lungs.cumsum(axis=0) == 0) & is_basal[:, None, None] & (skin_distance_mm < -22) & (hu < BONE_HU)
    )
    channels = [
        hu.clip(AIR_HU, 1000),
        lung_distance_mm.clip(-40, 40),
        skin_distance_mm.clip(-30, 35),
        abdomen,
        ignored,
    ]
    return np.rint(np.stack(channels)).astype(np.int16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("scan_paths", type=Path, nargs="+", help="whole chests in HU, with aerated lungs")
    arguments = parser.parse_args()
    np.savez_compressed(arguments.output_path, *map(build_training_volume, arguments.scan_paths))


if __name__ == "__main__":
    main()
