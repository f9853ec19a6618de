"""A small chest with an apex, a heart and noise of its own, and writers for it."""

import nibabel as nib
import numpy as np

from support.ct_exports import make_series, save_series

SPACING_MM = (8.0, 5.5, 5.5)
Z, Y, X = np.meshgrid(
    *((np.arange(n) - (n - 1) / 2) * step for n, step in zip((40, 64, 64), SPACING_MM, strict=True)),
    indexing="ij",
)
LUNG_SLICES = slice(5, 35)


def build_chest(seed=0):
    """Return [z, y, x] HU. Patients differ only in their noise, which makes them hard to tell apart."""
    half_width_mm = 125 * np.sqrt(np.clip((122 - Z) / 240, 1e-3, 1))
    pleura = (np.hypot(X / half_width_mm, (Y - 5) / (0.68 * half_width_mm)) < 1) & (np.abs(Z) < 120)
    mediastinum = (np.abs(X) < 14) | (np.hypot((X - 10) / 60, (Y + 45) / 55) < 1)
    hu = np.select([pleura & ~mediastinum, np.hypot(X / 160, Y / 120) < 1], [-830, 40], -1000)
    return np.rint(hu + np.random.default_rng(seed).normal(0, 15, hu.shape)).astype(np.int16)


def build_abdomen(seed=0):
    """Return 50 slices that end in the lung bases, on the grid of `build_chest` from z = -320 mm."""
    chest = build_chest(seed)
    return np.concatenate([*(build_chest(seed + n)[:5] for n in range(1, 9)), chest[:10]])


def get_affine(spacing_mm=SPACING_MM):
    return np.diag([-spacing_mm[2], -spacing_mm[1], spacing_mm[0], 1])


def save_volume(path, hu, spacing_mm=SPACING_MM):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(hu.T, get_affine(spacing_mm), dtype=np.int16), path)
    return path


def save_dicom(directory, hu, start_mm=0.0, step_mm=SPACING_MM[0], **attributes):
    """Write an axial series of study 1.9. A callable attribute is given the slice index."""
    attributes = {"StudyInstanceUID": "1.9", "PixelSpacing": list(SPACING_MM[1:])} | attributes
    images = make_series(start_mm + step_mm * np.arange(len(hu)), SliceThickness=step_mm)
    for index, (image, plane) in enumerate(zip(images, hu, strict=True)):
        image.update({key: value(index) if callable(value) else value for key, value in attributes.items()})
        image.hu = plane
    return save_series(images, directory)
