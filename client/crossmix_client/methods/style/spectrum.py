"""A scanner's style: the mean log amplitude of its scans in bands of spatial frequency.

The bands are fixed in cycles per voxel or in cycles per mm, as `preparation.style_units` selects. Styles in
both units have the same shape, and share the arithmetic below.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from crossmix_client.data.preprocessing.spectrum import AXIAL_FREQUENCIES, RADIAL_FREQUENCIES
from crossmix_common.core.arrays import Floats

AXIAL_BANDS = 4
RADIAL_BANDS = 12
BANDS = (AXIAL_BANDS, RADIAL_BANDS)
RADII = 96
"""Filters are tabulated at this many in-plane frequencies, up to the corner of the spectrum."""

FREQUENCY = np.hypot(np.linspace(0, 0.5, AXIAL_BANDS)[:, None], np.linspace(0, 0.5, RADIAL_BANDS))
"""Each band's frequency, in cycles per voxel."""

SCALE = np.minimum(6 * FREQUENCY, 2.5)
"""The typical difference between scanners in each band, which grows with frequency."""

COEFFICIENT_SHAPE = (3, 4)
"""Scanners differ smoothly, so a few cosine terms describe how. Fewer terms carry less privacy noise."""

PASSBAND_FREQUENCY = 0.12
"""A change of style fades out below this frequency."""

CENTRE = -2.9 * np.log1p(FREQUENCY / 0.09)
"""A typical style, independent of any site's data: CT spectra fall as a power of frequency."""

TYPICAL_SPECTRUM = -2.42 * np.log1p(np.hypot(1.54 * AXIAL_FREQUENCIES[:, None], RADIAL_FREQUENCIES) / 0.023)
"""The same law in cycles per mm, fitted to seven chests of LIDC-IDRI."""


@dataclass(frozen=True)
class Frequencies:
    """The frequencies of a grid's real Fourier transform, in cycles per voxel."""

    axial: Floats
    radial: Floats
    radius_index: Tensor
    """[y, x]: where each in-plane frequency lies in `radial`."""

    axial_weights: Floats
    """[z, band]: triangular weights that sum to one over the bands."""

    radial_weights: Floats


@cache
def get_frequencies(shape: tuple[int, ...], device: torch.device) -> Frequencies:
    axial = np.abs(np.fft.fftfreq(shape[0]))
    radial = np.linspace(0, np.sqrt(0.5), RADII)
    radius = np.hypot(np.fft.fftfreq(shape[1])[:, None], np.fft.rfftfreq(shape[2]))
    index = torch.from_numpy(np.rint(radius / radial[1]).astype(np.int64)).to(device)
    return Frequencies(
        axial,
        radial,
        index,
        compute_band_weights(axial, np.linspace(0, 0.5, AXIAL_BANDS)),
        compute_band_weights(radial, np.linspace(0, 0.5, RADIAL_BANDS)),
    )


def compute_band_weights(frequencies: Floats, centers: Floats) -> Floats:
    """Return [*frequencies.shape, band] weights that interpolate linearly between the bands' `centers`."""
    return np.stack([np.interp(frequencies, centers, peak) for peak in np.eye(len(centers))], axis=-1)


def convert_spectrum(spectrum: Floats) -> Floats:
    """Return the style in mm of a result of `measure_spectrum`. In either unit, `CENTRE` is typical."""
    return spectrum - TYPICAL_SPECTRUM + CENTRE


def measure_styles(hu: Tensor) -> Floats:
    """Return styles in voxels: [scan, axial band, radial band] log amplitudes over the lowest band."""
    grid = get_frequencies(tuple(hu.shape[1:]), hu.device)
    # Tapering keeps the cut edges of the grid, which no scanner made, out of the spectrum.
    z, y, x = (torch.hann_window(n + 2, periodic=False, device=hu.device)[1:-1] for n in hu.shape[1:])
    centred = hu - hu.float().mean((1, 2, 3), keepdim=True)
    amplitude = torch.fft.rfftn(
        centred * z[:, None, None] * y[:, None] * x, dim=(1, 2, 3), norm="ortho"
    ).abs()
    in_plane = torch.from_numpy(grid.radial_weights).to(amplitude)[grid.radius_index] + 1e-6
    radial = torch.einsum("nzyx,yxr->nzr", (amplitude + 0.01).log(), in_plane / in_plane.sum((0, 1)))
    styles = np.einsum("nzr,za->nar", radial.cpu().numpy(), grid.axial_weights / grid.axial_weights.sum(0))
    return styles - styles[:, :1, :1]


def to_coefficients(difference: Floats) -> Floats:
    """Return the low-order cosine coefficients of a difference between styles."""
    scaled = np.divide(difference, SCALE, out=np.zeros(difference.shape), where=SCALE > 0)
    return fft.dctn(scaled, norm="ortho", axes=(-2, -1))[..., : COEFFICIENT_SHAPE[0], : COEFFICIENT_SHAPE[1]]


def from_coefficients(coefficients: Floats) -> Floats:
    return SCALE * fft.idctn(coefficients, s=BANDS, norm="ortho", axes=(-2, -1))


def compute_log_gain(source: Floats, target: Floats) -> Floats:
    """Return the log gain from `source` to `target` styles, without what anatomy and lesions contribute.

    Those are a spectrum's fine structure and its lowest frequencies, which no scanner attenuates.
    """
    return from_coefficients(to_coefficients(target - source)) * (
        1 - np.exp(-((FREQUENCY / PASSBAND_FREQUENCY) ** 2))
    )
