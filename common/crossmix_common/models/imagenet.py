"""ResNets in ImageNet's layout: over slices, or inflated to volumes. They keep no batch statistics."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from crossmix_common.config.network import NetworkConfig
from crossmix_common.config.presets import RESNET18
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.classifier import Classifier, pool_mean_and_max
from crossmix_common.models.convolution import padded_conv3d
from crossmix_common.models.inputs import WINDOWS_HU
from crossmix_common.models.pretrained import PretrainedWeights
from crossmix_common.models.residual import (
    BlockSpec,
    ResidualBlock,
    build_group_norm,
    get_output_channels,
    iter_block_specs,
)

RGB_CHANNELS = 3
MEAN, SD = 0.45, 0.226
"""The statistics of ImageNet's pixels."""

WEIGHT_SCALE = 16
"""Pretrained weights are stored this much too large, so a study's usual rate moves them this much less."""

Layer = Callable[[int, int, int, int, tuple[str, str]], nn.Module]
"""From inputs, outputs, kernel, stride and the stored names of a convolution and its BatchNorm."""


class WindowsToRgb(nn.Module):
    """The two windows as red and blue, and their mean as green."""

    def forward(self, input: Tensor) -> Tensor:
        return (torch.stack([input[:, 0], input.mean(1), input[:, 1]], dim=1) - MEAN) / SD


class FoldedConv(nn.Module):
    """A convolution with its frozen BatchNorm folded in, in two or three dimensions."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, names: tuple[str, str], axes: int = 2
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.names = stride, kernel // 2, names
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, *(kernel,) * axes))
        self.bias = nn.Parameter(torch.zeros(outputs))

    @torch.no_grad()
    def load(self, weights: PretrainedWeights) -> None:
        (conv, norm), (outputs, inputs, kernel) = self.names, self.weight.shape[:3]
        gain, bias, mean, variance = (
            weights.read_tensor(f"{norm}.{part}", outputs)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / (variance + 1e-5).sqrt()
        filters = (
            weights.read_tensor(f"{conv}.weight", outputs, inputs, kernel, kernel) * gain[:, None, None, None]
        )
        # Spread evenly along z, so that a stack of equal slices gives what one slice would.
        self.weight.copy_(
            WEIGHT_SCALE * (filters if self.weight.dim() == 4 else filters[:, :, None] / kernel)
        )
        self.bias.copy_(WEIGHT_SCALE * (bias - mean * gain))

    def forward(self, input: Tensor) -> Tensor:
        convolve = functional.conv2d if self.weight.dim() == 4 else padded_conv3d
        return convolve(
            input, self.weight / WEIGHT_SCALE, self.bias / WEIGHT_SCALE, self.stride, self.padding
        )


class NormalizedConv(nn.Module):
    """Standardized filters and GroupNorm within each slice, for training from scratch."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, names: tuple[str, str]) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = build_group_norm(outputs)

    def forward(self, input: Tensor) -> Tensor:
        filters = functional.layer_norm(self.conv.weight, self.conv.weight.shape[1:], eps=1e-8)
        return self.norm(functional.conv2d(input, filters, None, self.conv.stride, self.conv.padding))


def _build_block(layer: Layer, spec: BlockSpec) -> ResidualBlock:
    name = f"layer{spec.stage + 1}.{spec.position}"
    branch = {
        "first": layer(spec.inputs, spec.outputs, 3, spec.stride, (f"{name}.conv1", f"{name}.bn1")),
        "relu": nn.ReLU(),
        "second": layer(spec.outputs, spec.outputs, 3, 1, (f"{name}.conv2", f"{name}.bn2")),
    }
    keys = f"{name}.downsample.0", f"{name}.downsample.1"
    projection = layer(spec.inputs, spec.outputs, 1, spec.stride, keys) if spec.needs_projection else None
    return ResidualBlock(branch, projection)


def build_trunk(network: NetworkConfig) -> nn.Sequential:
    """Return the stem followed by one module for each stage."""
    axes = 2 if network.kind == "slices" else 3
    layer: Layer = partial(FoldedConv, axes=axes) if network.pretrained else NormalizedConv
    entry, channels = (
        (WindowsToRgb(), RGB_CHANNELS) if network.pretrained else (nn.Identity(), len(WINDOWS_HU))
    )
    stem = layer(channels, network.widths[0], network.stem_kernel, 2, ("conv1", "bn1"))
    stages = [nn.Sequential() for _ in network.widths]
    if network.stem_pool:
        stages[0].append((nn.MaxPool2d if axes == 2 else nn.MaxPool3d)(3, 2, 1))
    for spec in iter_block_specs(network):
        stages[spec.stage].append(_build_block(layer, spec))
    return nn.Sequential(nn.Sequential(entry, stem, nn.ReLU()), *stages)


class SliceWise(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, input: Tensor) -> Tensor:
        maps = self.network(input.transpose(1, 2).flatten(0, 1))
        return maps.unflatten(0, (-1, input.shape[2])).transpose(1, 2)


class ImagenetClassifier(Classifier):
    def __init__(self, network: NetworkConfig, class_count: int) -> None:
        if network.pretrained:
            _require_resnet18_shape(network)
        trunk, channels, by_slice = (
            build_trunk(network),
            get_output_channels(network),
            network.kind == "slices",
        )
        super().__init__(
            SliceWise(trunk) if by_slice else trunk, channels * (1 if by_slice else 2), class_count
        )
        self._by_slice, self._pretrained = by_slice, network.pretrained

    def pool_features(self, maps: Tensor) -> Tensor:
        return maps.float().mean((3, 4)).amax(2) if self._by_slice else pool_mean_and_max(maps)

    def load_pretrained(self) -> None:
        if self._pretrained:
            load_resnet18(self)


def _require_resnet18_shape(network: NetworkConfig) -> None:
    if not (
        network.widths == RESNET18["widths"][: len(network.widths)]
        and set(network.blocks) <= {1, 2}
        and network.stem_kernel == RESNET18["stem_kernel"]
    ):
        raise CrossmixError(
            "ImageNet weights fit only ResNet-18, or its first stages. Use the preset paper, or under "
            "[network] set widths = [64, 128, 256, 512], blocks = [2, 2, 2, 2] and stem_kernel = 7."
        )


def load_resnet18(network: nn.Module) -> None:
    weights = PretrainedWeights.locate_file("resnet18")
    for module in network.modules():
        if isinstance(module, FoldedConv):
            module.load(weights)
