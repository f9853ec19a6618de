"""The reference cohort: synthetic chest CT in which the site predicts the class.

    sites/<site>/<class>/*.nii.gz   seven training sites, one class each
    internal/<class>/*.nii.gz       new patients on their own class's scanners
    swapped/<class>/*.nii.gz        new patients on the other classes' scanners
    external/<class>/*.nii.gz       every class, scanners drawn regardless of class

Site sizes are a quarter of those in Li et al. 2022 (Mix-and-Interpolate, Table II).
Scanner effects are exaggerated so that they survive on a grid that two CPU cores can
train on. A score here says that a method resists a shortcut, and nothing clinical.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.special import expit

Volume = NDArray[np.floating]
Mask = NDArray[np.bool_]
Rng = np.random.Generator

SHAPE = (24, 72, 72)  # z, y, x
SPACING_MM = (12.0, 5.0, 5.0)
TEST_SIZES = {"covid": 100, "cap": 60, "normal": 80}

Z, Y, X = np.meshgrid(*(np.linspace(-1, 1, n, dtype="f4") for n in SHAPE), indexing="ij")
FZ, FY, FX = np.meshgrid(fft.fftfreq(SHAPE[0]), fft.fftfreq(SHAPE[1]), fft.rfftfreq(SHAPE[2]), indexing="ij")


@dataclass(frozen=True)
class Scanner:
    """How a site renders a patient. Widths are Gaussian sigmas in voxels."""

    blur: float
    sharpen: float
    slice_blur: float
    noise_hu: float
    noise_grain: float
    offset_hu: float
    contrast_hu: float = 0.0
    table: bool = False
    padding_hu: float | None = None
    artefact: Callable[[Rng], Volume] | None = None


@dataclass(frozen=True)
class Site:
    label: str
    scans: int
    scanner: Scanner


SITES = {
    "site1": Site("covid", 76, Scanner(0.45, 0.7, 0.3, 60, 0.2, 12, padding_hu=-2048)),
    "site2": Site("covid", 185, Scanner(0.6, 0.4, 0.45, 45, 0.45, 5, padding_hu=-3024)),
    "site3": Site("cap", 36, Scanner(1.05, 0, 0.9, 18, 0.9, -8, 170, table=True)),
    "site4": Site("cap", 54, Scanner(0.9, 0, 0.45, 26, 0.75, 0, 120, table=True)),
    "site5": Site("cap", 73, Scanner(0.8, 0.1, 0.6, 28, 0.6, -3)),
    "site6": Site("normal", 50, Scanner(1.2, 0, 1.35, 12, 1.05, -14, table=True)),
    "site7": Site("normal", 68, Scanner(0.85, 0, 0.6, 24, 0.6, -4)),
}


def build_gaussian(in_plane: float, axial: float) -> Volume:
    return np.exp(-2 * np.pi**2 * (in_plane**2 * (FX**2 + FY**2) + axial**2 * FZ**2)).astype("f4")


def apply_filter(volume: Volume, response: Volume) -> Volume:
    return fft.irfftn(fft.rfftn(volume) * response, SHAPE)


def sample_smooth_noise(rng: Rng, in_plane: float, axial: float) -> Volume:
    noise = apply_filter(rng.standard_normal(SHAPE, dtype="f4"), build_gaussian(in_plane, axial))
    return noise / noise.std()


def sample_lesions(rng: Rng, label: str, lung: Mask, depth: Volume) -> Volume:
    """COVID is several faint peripheral patches; pneumonia is one or two dense central ones."""
    added_hu = np.zeros(SHAPE, "f4")
    if label == "normal":
        return added_hu
    count, region, radii, densities = {
        "covid": (rng.integers(1, 7), lung & (depth > 0.72), (0.1, 0.2), (130, 380)),
        "cap": (rng.integers(1, 3), lung & (depth < 0.7), (0.1, 0.24), (350, 820)),
    }[label]
    ragged = 0.2 * sample_smooth_noise(rng, 2.2, 1.1)
    for centre in map(tuple, rng.choice(np.argwhere(region), count)):
        distance = np.sqrt((X - X[centre]) ** 2 + (Y - Y[centre]) ** 2 + (0.6 * (Z - Z[centre])) ** 2)
        inside = expit(6 * (1 - distance / rng.uniform(*radii) - ragged))
        added_hu = np.maximum(added_hu, rng.uniform(*densities) * inside)
    return added_hu


def sample_patient(rng: Rng, label: str) -> tuple[Volume, Volume]:
    """Return true attenuation in HU, and each voxel's blood fraction."""
    width, height = rng.uniform(0.78, 0.92), rng.uniform(0.58, 0.74)
    warp = 0.025 * sample_smooth_noise(rng, 9, 4.5)
    trunk = np.hypot(X / width, Y / height) + warp
    hu = np.select([trunk < rng.uniform(0.88, 0.95), trunk < 1], [45, -90], -1000).astype("f4")
    heart = ((X - 0.06) / 0.2) ** 2 + ((Y + 0.15) / 0.25) ** 2 + ((Z + 0.2) / 0.7) ** 2 < 1
    depth = warp + np.minimum(
        *(
            np.sqrt(
                ((X - side * width * 0.43) / (width * rng.uniform(0.3, 0.36))) ** 2
                + (Y / (height * rng.uniform(0.64, 0.72))) ** 2
                + (Z / rng.uniform(0.85, 0.98)) ** 2
            )
            for side in (-1, 1)
        )
    )
    lung = (depth < 1) & ~heart
    vessels = lung & (sample_smooth_noise(rng, 1.35, 1.8) > 1.9 + 0.6 * depth)
    tissue = rng.uniform(-880, -790) + 25 * sample_smooth_noise(rng, 4.5, 2.2) + rng.uniform(0, 50) * Y
    hu[lung] = np.minimum(tissue + sample_lesions(rng, label, lung, depth), 40)[lung]
    hu[vessels] = np.maximum(hu[vessels], -350)
    hu[heart] = 45
    hu[np.hypot(X, Y - height * 0.68) < 0.1] = rng.uniform(300, 500)
    return hu, (heart + 0.6 * vessels).astype("f4")


def sample_scan(rng: Rng, label: str, scanner: Scanner) -> NDArray[np.int16]:
    hu, blood = sample_patient(rng, label)
    hu += scanner.contrast_hu * rng.uniform(0.7, 1.3) * blood
    if scanner.table:
        hu[(np.abs(Y - 0.9 + 0.1 * X**2) < 0.025) & (np.abs(X) < 0.7)] = 200
    kernel = build_gaussian(scanner.blur * rng.uniform(0.9, 1.1), scanner.slice_blur)
    hu = apply_filter(hu, kernel * (1 + scanner.sharpen * (1 - build_gaussian(1.5, 0))))
    grain = sample_smooth_noise(rng, scanner.noise_grain, scanner.slice_blur)
    hu += scanner.noise_hu * rng.uniform(0.8, 1.2) * grain + scanner.offset_hu + rng.uniform(-4, 4)
    if scanner.artefact:
        hu += scanner.artefact(rng)
    hu = np.maximum(hu, -1024)
    if scanner.padding_hu is not None:
        hu[np.hypot(X, Y) > 1.02] = scanner.padding_hu
    return hu.round().astype(np.int16)


def sample_scanner(rng: Rng) -> Scanner:
    u = rng.uniform
    return Scanner(
        blur=u(0.45, 1.2),
        sharpen=u(0, 0.6),
        slice_blur=u(0.3, 1.35),
        noise_hu=u(12, 60),
        noise_grain=u(0.2, 1.05),
        offset_hu=u(-15, 15),
        contrast_hu=150 if u() < 0.3 else 0,
        table=u() < 0.5,
        padding_hu=-2048 if u() < 0.5 else None,
    )


def write_scans(directory: Path, rng: Rng, label: str, scanners: Sequence[Scanner]) -> None:
    (directory / label).mkdir(parents=True, exist_ok=True)
    affine = np.diag([-SPACING_MM[2], -SPACING_MM[1], SPACING_MM[0], 1])
    for scanner in scanners:
        image = nib.Nifti1Image(sample_scan(rng, label, scanner).T, affine)
        image.header.set_xyzt_units("mm")
        nib.save(image, directory / label / f"{rng.bytes(6).hex()}.nii.gz")


def write_cohort(output_directory: Path, sites: dict[str, Site], seed: int) -> None:
    rng = np.random.default_rng(seed)
    for name, site in sites.items():
        write_scans(output_directory / "sites" / name, rng, site.label, [site.scanner] * site.scans)
    for label, count in TEST_SIZES.items():
        own_scanners = [s.scanner for s in sites.values() if s.label == label]
        other_scanners = [s.scanner for s in sites.values() if (s.label == "covid") != (label == "covid")]
        write_scans(output_directory / "internal", rng, label, list(islice(cycle(own_scanners), count)))
        write_scans(output_directory / "swapped", rng, label, list(islice(cycle(other_scanners), count)))
        write_scans(output_directory / "external", rng, label, [sample_scanner(rng) for _ in range(count)])
