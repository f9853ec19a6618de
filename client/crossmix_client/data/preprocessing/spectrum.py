"""A scan's amplitude spectrum at fixed physical frequencies, which is independent of any study's grid."""

import numpy as np
from scipy import fft

from crossmix_client.data.preprocessing.resampling import reorient_volume, resample_volume
from crossmix_client.data.volume import AIR_HU, Volume
from crossmix_common.core.arrays import Floats

AXIAL_FREQUENCIES = np.array([0, 0.015, 0.03, 0.06])
RADIAL_FREQUENCIES = np.array([0, 0.012, 0.022, 0.032, 0.043, 0.055, 0.07, 0.085, 0.1, 0.125, 0.16, 0.21])
"""The centers of the bands, in cycles per mm."""

MIN_SPACING_MM = np.array([7.0, 2.0, 2.0])
"""Finer scans are first resampled to this spacing along z, y and x, which still resolves the last bands."""

MAX_SHAPE = (256, 256, 256)
MAX_HU = 0
"""Bone, metal and contrast agent are clipped, since they differ between patients and not between scanners."""

AMPLITUDE_FLOOR_HU = 0.01


def measure_spectrum(volume: Volume) -> Floats:
    """Return [axial band, radial band] mean log amplitudes, relative to the lowest band.

    A band above the scan's Nyquist frequency takes the value at that frequency.
    """
    volume = reorient_volume(volume, MAX_SHAPE)
    extent_mm = volume.spacing_mm * volume.hu.shape
    shape = np.minimum(np.rint(extent_mm / MIN_SPACING_MM).astype(int).clip(2, MAX_SHAPE), volume.hu.shape)
    hu = resample_volume(volume.hu, shape.tolist()).clip(AIR_HU, MAX_HU)
    # A Hann window keeps the cut edges of the volume out of the spectrum.
    z, y, x = (np.hanning(length + 2)[1:-1].astype(np.float32) for length in hu.shape)
    amplitude = np.abs(fft.rfftn((hu - hu.mean()) * z[:, None, None] * (y[:, None] * x), norm="ortho"))
    z_mm, y_mm, x_mm = extent_mm / shape
    axial = np.abs(fft.fftfreq(shape[0], z_mm))
    radial = np.hypot(fft.fftfreq(shape[1], y_mm)[:, None], fft.rfftfreq(shape[2], x_mm)).ravel()
    spectrum = (
        _compute_band_weights(axial, AXIAL_FREQUENCIES, z_mm).T
        @ np.log(amplitude + AMPLITUDE_FLOOR_HU).reshape(len(axial), -1)
        @ _compute_band_weights(radial, RADIAL_FREQUENCIES, max(y_mm, x_mm))
    )
    return spectrum - spectrum[0, 0]


def _compute_band_weights(frequencies: Floats, centers: Floats, spacing_mm: float) -> Floats:
    """Return [frequency, band] Gaussian weights that sum to one in each band."""
    distances = (frequencies[:, None] - np.minimum(centers, 0.5 / spacing_mm)) / np.gradient(centers)
    weights = np.exp(-2 * (distances**2 - (distances**2).min(0)).clip(max=20))
    return weights / weights.sum(0)
