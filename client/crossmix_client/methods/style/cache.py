"""The styles of a site's own scans. They never leave the site."""

from collections.abc import Sequence

import numpy as np

from crossmix_client.data.dataset import Dataset
from crossmix_client.methods.style.spectrum import convert_spectrum, measure_styles
from crossmix_common.core.arrays import Floats
from crossmix_common.core.device import Device, to_device


class StyleCache:
    """Loads or measures each scan's style on first use, in the dataset's `style_units`."""

    def __init__(self, dataset: Dataset, device: Device) -> None:
        self._dataset, self._device = dataset, device.torch_device
        self._styles: dict[int, Floats] = {}

    def get_styles(self, indices: Sequence[int]) -> Floats:
        """Return [scan, axial band, radial band] for these indices of the dataset."""
        for index in set(indices) - self._styles.keys():
            self._styles[index] = self._load_style(index)
        return np.stack([self._styles[index] for index in indices])

    def _load_style(self, index: int) -> Floats:
        if self._dataset.preparation.style_units == "mm":
            return convert_spectrum(self._dataset.entries[index].read_spectrum())
        hu, _ = self._dataset.read([index])
        return measure_styles(to_device(hu, self._device))[0]


def read_style_spacing(dataset: Dataset, indices: Sequence[int]) -> Floats | None:
    """Return the `spacing_mm` argument of `StyleFilter.apply_to` for these indices of the dataset."""
    if dataset.preparation.style_units == "voxels":
        return None
    return (
        np.array([dataset.entries[index].read_extent_mm() for index in indices]) / dataset.preparation.shape
    )
