"""The encoder, generator and discriminator."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from crossmix_common.models.adasin.moments import (
    DETAIL_SCALES,
    apply_adasin,
    compute_log_detail,
    compute_moments,
)
from crossmix_common.models.adasin.sizes import AdasinSizes
from crossmix_common.models.inputs import WINDOWS_HU

LEAKY_RELU_ALPHA = 0.2
CHANNELS = len(WINDOWS_HU) + 1

DETAIL_GAIN = 5
"""Scales a code's two detail values, so that they affect its principal components."""


class StyleCode(NamedTuple):
    """The donor slice's statistics that the generator and its losses use. Each field is [slice, value]."""

    mean: Tensor
    log_sd: Tensor
    texture: Tensor
    style: Tensor
    detail: Tensor


def _build_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1)
    nn.init.kaiming_normal_(conv.weight, LEAKY_RELU_ALPHA)
    return nn.Sequential(conv, nn.LeakyReLU(LEAKY_RELU_ALPHA))


class Encoder(nn.Module):
    def __init__(self, sizes: AdasinSizes) -> None:
        super().__init__()
        widths = [sizes.width << level for level in range(sizes.halvings + 1)]
        halvings = (_build_conv(inputs, outputs, 2) for inputs, outputs in itertools.pairwise(widths))
        self.early = nn.Sequential(_build_conv(CHANNELS, widths[0]), *halvings)
        self.to_structure = nn.Sequential(
            _build_conv(widths[-1], widths[-1]), nn.Conv2d(widths[-1], sizes.structure, 1)
        )
        self.late = nn.Sequential(
            _build_conv(widths[-1], widths[-1], 2), _build_conv(widths[-1], 2 * widths[-1], 2)
        )
        self.to_texture = nn.Linear(2 * widths[-1], sizes.texture)  # a 1×1 convolution, after pooling

    def encode_structure(self, slices: Tensor) -> Tensor:
        return self.to_structure(self.early(slices))

    def encode_style(self, slices: Tensor, style: Tensor) -> StyleCode:
        early, mask = self.early(slices), slices[:, -1:]
        mean, sd = compute_moments(self.to_structure(early), mask)
        texture = self.to_texture(compute_moments(self.late(early), mask)[0]).float()
        return StyleCode(
            mean, sd.log(), functional.normalize(texture), style, DETAIL_GAIN * compute_log_detail(slices)
        )


class ModulatedConv(nn.Module):
    """Weight modulation and demodulation (Karras et al. 2020).

    Scaling the inputs and outputs equals scaling each slice's own filters, and needs one shared convolution.
    """

    def __init__(self, inputs: int, outputs: int, texture: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3) / (3 * inputs**0.5))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scales = nn.Linear(texture, inputs)

    def forward(self, input: Tensor, texture: Tensor) -> Tensor:
        scales = 1 + self.scales(texture)
        norms = (scales.square() @ self.weight.square().sum((2, 3)).T + 1e-8).rsqrt()
        output = functional.conv2d(input * scales[..., None, None], self.weight, padding=1)
        return torch.addcmul(self.bias[:, None, None], output, norms[..., None, None])


class Generator(nn.Module):
    """The texture reaches every convolution but the last. Noise is added before that, as in StyleGAN."""

    def __init__(self, sizes: AdasinSizes) -> None:
        super().__init__()
        widths = [sizes.width << level for level in reversed(range(sizes.halvings + 1))]
        pairs = itertools.pairwise([sizes.structure, widths[0], *widths])
        self.grain = nn.Conv2d(1, widths[-1], 3, padding=1, bias=False)
        self.grain_size = nn.Linear(DETAIL_SCALES, widths[-1], bias=False)
        self.convs = nn.ModuleList(ModulatedConv(inputs, outputs, sizes.texture) for inputs, outputs in pairs)
        self.last = nn.Conv2d(widths[-1], len(WINDOWS_HU), 3, padding=1)

    def forward(self, structure: Tensor, slices: Tensor, code: StyleCode) -> Tensor:
        """G(AdaSIN(s₁, s₂), t₂), in the mask of x₁."""
        mask = slices[:, -1:]
        maps = apply_adasin(structure, mask, code.mean, code.log_sd.exp())
        for index, conv in enumerate(self.convs):
            if index > 1:
                maps = functional.interpolate(maps, scale_factor=2)
            maps = functional.leaky_relu(conv(maps, code.texture), LEAKY_RELU_ALPHA)
        grain = (
            self.grain(_hash_noise(slices))
            * self.grain_size(0.3 * (code.detail / DETAIL_GAIN).exp())[..., None, None]
        )
        windows = self.last(maps[..., : mask.shape[2], : mask.shape[3]] + grain)
        return torch.cat([windows.float() * mask, mask], dim=1)


def _hash_noise(slices: Tensor) -> Tensor:
    """White noise that is a hash of each pixel's index and value, so that rounds are reproducible."""
    positions = torch.arange(slices.shape[2] * slices.shape[3], device=slices.device).view(slices.shape[2:])
    return (1e4 * positions.sin() + 12345 * slices[:, :1].float()).sin()


class Discriminator(nn.Module):
    def __init__(self, sizes: AdasinSizes) -> None:
        super().__init__()
        widths = [CHANNELS, *(sizes.width << level for level in range(sizes.halvings + 1))]
        halvings = (_build_conv(inputs, outputs, 2) for inputs, outputs in itertools.pairwise(widths))
        self.layers = nn.Sequential(*halvings, nn.Conv2d(widths[-1], 1, 3, padding=1))

    def forward(self, slices: Tensor) -> Tensor:
        """A logit for each patch."""
        return self.layers(slices).float()
