"""Inference of the lung segmentation U-Net in NumPy, so that preprocessing does not import PyTorch.

`crossmix_lab.lung_segmentation` defines and trains the network. Features are indexed [z, y, x, channel].
"""

import functools
from collections.abc import Mapping
from importlib import resources

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from safetensors.numpy import load

Floats = NDArray[np.float32]

LEVEL_COUNT = 4
SIZE_MULTIPLE = 2**LEVEL_COUNT
"""Each level halves the grid, so the input is padded to a multiple of this."""


class LungNetwork:
    """Holds no state besides its weights, so threads may share an instance."""

    def __init__(self, tensors: Mapping[str, NDArray[np.floating]]) -> None:
        self._tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        self.spacing_mm = self._tensors["spacing_mm"].astype(np.float64)
        """The (z, y, x) voxel size of the input, for an adult."""

    def predict_coefficients(self, hu: Floats) -> tuple[Floats, Floats]:
        """Return the offset and the gain for `compute_logits`, at half the resolution of `hu`.

        Args:
            hu: [z, y, x] at `spacing_mm`, with an even size along each axis.
        """
        margins = -np.array(hu.shape) % SIZE_MULTIPLE
        starts = margins // 4 * 2
        features = np.zeros((*(hu.shape + margins), 3), np.float32)
        scanned = tuple(slice(start, start + size) for start, size in zip(starts, hu.shape, strict=True))
        for channel, window_hu in enumerate(self._tensors["input_windows_hu"]):
            features[scanned][..., channel] = _apply_window(hu, window_hu)
        features[scanned[0], ..., 2] = 1  # in-plane padding is air; along z it is marked as not scanned

        skips = []
        for level in range(LEVEL_COUNT):
            features = self._downsample_features(features, f"down{level}")
            for index in range(2 if level else 1):
                self._add_convolution(features, f"encode{level}_{index}")
            skips.append(features)
        for level in range(LEVEL_COUNT - 1, 0, -1):
            features = skips[level - 1] + self._upsample_features(features, f"up{level}")
            self._add_convolution(features, f"decode{level}")
        features = features[tuple(slice(span.start // 2, span.stop // 2) for span in scanned)]
        coefficients = features @ self._tensors["head.weight"] + self._tensors["head.bias"]
        return coefficients[..., 0], coefficients[..., 1]

    def compute_logits(self, offset: Floats, hu_gain: Floats, hu: Floats) -> Floats:
        """Return the log-odds of lung. The three arguments are on one grid, of any resolution."""
        return offset + hu_gain * (2 * _apply_window(hu, self._tensors["boundary_window_hu"]) - 1)

    def _apply_activation(self, features: Floats, layer_name: str) -> Floats:
        features += self._tensors[f"{layer_name}.bias"]
        return np.maximum(features, 0, out=features)

    def _downsample_features(self, features: Floats, layer_name: str) -> Floats:
        weight = self._tensors[f"{layer_name}.weight"]
        depth, height, width = (size // 2 for size in features.shape[:3])
        blocks = features.reshape(depth, 2, height, 2, width, -1).transpose(0, 2, 4, 1, 3, 5)
        product = blocks.reshape(depth * height * width, -1) @ weight.reshape(-1, weight.shape[-1])
        return self._apply_activation(product, layer_name).reshape(depth, height, width, -1)

    def _upsample_features(self, features: Floats, layer_name: str) -> Floats:
        weight = self._tensors[f"{layer_name}.weight"]
        depth, height, width, channel_count = features.shape
        product = features.reshape(-1, channel_count) @ np.moveaxis(weight, 3, 0).reshape(channel_count, -1)
        blocks = product.reshape(depth, height, width, 2, 2, -1).transpose(0, 3, 1, 4, 2, 5)
        return self._apply_activation(blocks.reshape(2 * depth, 2 * height, 2 * width, -1), layer_name)

    def _add_convolution(self, features: Floats, layer_name: str) -> None:
        """Add a 3 × 3 × 3 convolution of `features` to it. Slices are unrolled singly, to stay in cache."""
        depth, height, width, channel_count = features.shape
        weight = self._tensors[f"{layer_name}.weight"].reshape(3, -1, channel_count)
        padded = np.zeros((depth, height + 2, width + 2, channel_count), np.float32)
        padded[:, 1:-1, 1:-1] = features
        z_stride, y_stride, x_stride, channel_stride = padded.strides
        patches = as_strided(
            padded,
            (depth, height, width, 3, 3 * channel_count),
            (z_stride, y_stride, x_stride, y_stride, channel_stride),
        )
        total = np.zeros((depth + 2, height * width, channel_count), np.float32)
        for index, plane in enumerate(patches):
            total[index : index + 3] += plane.reshape(height * width, -1) @ weight[::-1]
        features += self._apply_activation(total[1:-1], layer_name).reshape(features.shape)


def _apply_window(hu: Floats, window_hu: Floats) -> Floats:
    scaled: Floats = (hu - window_hu[0]) / (window_hu[1] - window_hu[0])
    return scaled.clip(0, 1, out=scaled)


@functools.cache
def load_lung_network() -> LungNetwork:
    return LungNetwork(load(resources.files(__package__).joinpath("lung_network.safetensors").read_bytes()))
