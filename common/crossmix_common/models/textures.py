"""Texture features for the opacity network: the frozen stem and first stage of ImageNet's ResNet-18."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from crossmix_common.config.network import NetworkConfig
from crossmix_common.config.presets import RESNET18
from crossmix_common.models import imagenet
from crossmix_common.models.opacity_maps import pad_to_cells

TEXTURE_COUNT = 64
BLOCK_COUNT = 2
FILTER_SHAPES = [(TEXTURE_COUNT, 1, 7, 7)] + [(TEXTURE_COUNT, TEXTURE_COUNT, 3, 3)] * 2 * BLOCK_COUNT

STORAGE_SCALE = 4096
"""The weights are stored this much too large, so that noise in a summed gradient cannot move them."""

CONTRAST = 1.3
BACKGROUND_LEVEL = 0.2
"""The grey level of a scan's mean lung density, and of everything outside the lungs."""

OUTPUT_GAIN = 0.15
"""Brings the features to the range of the opacity histograms."""


class TextureMaps(nn.Module):
    """From the input of `OpacityMaps` to [scan, TEXTURE_COUNT, z, y, x] features on the same cells.

    Its weights are a parameter only so that the coordinator can send them to the sites. They get no gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sizes = [size for shape in FILTER_SHAPES for size in (math.prod(shape), shape[0])]
        self.weights = nn.Parameter(torch.zeros(sum(self._sizes)))

    @torch.no_grad()
    def load_pretrained(self) -> None:
        stage = {"kind": "slices", "pretrained": True, "widths": (TEXTURE_COUNT,), "blocks": (BLOCK_COUNT,)}
        trunk = imagenet.build_trunk(NetworkConfig.model_validate(RESNET18 | stage))
        imagenet.load_resnet18(trunk)
        stem_filters, *others = trunk.parameters()
        # A grey image has three equal channels, so their filters add up.
        weights = nn.utils.parameters_to_vector([stem_filters.sum(1), *others])
        self.weights.copy_(weights * (STORAGE_SCALE / imagenet.WEIGHT_SCALE))

    def forward(self, input: Tensor, lung_fraction: Tensor) -> Tensor:
        """Each feature's mean over the scan's lung is subtracted, since it mostly describes the scanner."""
        density, mask = pad_to_cells(input).unbind(1)
        image = (CONTRAST * mask * _subtract_mean(density, mask) + BACKGROUND_LEVEL).clamp(0, 1)
        slices = ((image[:, ::2] + image[:, 1::2]) / 2 - imagenet.MEAN) / imagenet.SD
        features = self._apply_resnet(slices.flatten(0, 1)[:, None])
        features = features.unflatten(0, (-1, slices.shape[1])).transpose(1, 2)
        return OUTPUT_GAIN * lung_fraction * _subtract_mean(features, lung_fraction)

    def _apply_resnet(self, images: Tensor) -> Tensor:
        parts = (self.weights.detach() / STORAGE_SCALE).split(self._sizes)

        def apply_convolution(maps: Tensor, layer: int, stride: int = 1) -> Tensor:
            shape = FILTER_SHAPES[layer]
            return functional.conv2d(
                maps, parts[2 * layer].view(shape), parts[2 * layer + 1], stride, shape[2] // 2
            )

        maps = apply_convolution(images, 0, stride=2).contiguous(memory_format=torch.channels_last)
        maps = functional.max_pool2d(maps, 3, 2, 1).relu()
        for layer in range(1, len(FILTER_SHAPES), 2):
            maps = (apply_convolution(apply_convolution(maps, layer).relu(), layer + 1) + maps).relu()
        return maps


def _subtract_mean(values: Tensor, weights: Tensor) -> Tensor:
    axes = (-3, -2, -1)
    return values - (values * weights).sum(axes, keepdim=True) / weights.sum(axes, keepdim=True).clamp_min(1)
