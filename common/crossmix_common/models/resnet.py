"""The 3D ResNet that trains from scratch, with standardized filters and GroupNorm."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from crossmix_common.config.network import NetworkConfig
from crossmix_common.models.classifier import Classifier, pool_mean_and_max
from crossmix_common.models.convolution import StandardizedConv, StemConv
from crossmix_common.models.imagenet import ImagenetClassifier
from crossmix_common.models.inputs import WINDOWS_HU, subtract_lung_mean
from crossmix_common.models.residual import (
    BlockSpec,
    ResidualBlock,
    build_group_norm,
    get_output_channels,
    iter_block_specs,
)


class MeanCentering(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return subtract_lung_mean(input)


class MaxPool(nn.Module):
    """A maximum loses nothing in bfloat16, yet a CPU's autocast would copy the largest maps to float32."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return functional.max_pool3d(input, 3, 2, 1)


class ResNet3d(Classifier):
    TEST_TIME_FLIPS = ((2, 3), (3, 4), (2, 4))

    def __init__(self, network: NetworkConfig, class_count: int) -> None:
        width = network.widths[0]
        layers: list[nn.Module] = [MeanCentering()] if network.centred else []
        layers += [StemConv(len(WINDOWS_HU), width, network.stem_kernel), build_group_norm(width)]
        if network.stem_pool:
            layers.append(MaxPool())  # commutes with the ReLU, which then has fewer voxels to process
        layers += [nn.ReLU(inplace=True), *map(_build_block, iter_block_specs(network))]
        super().__init__(nn.Sequential(*layers), 2 * get_output_channels(network), class_count)

    def pool_features(self, maps: Tensor) -> Tensor:
        return pool_mean_and_max(maps)


def build_resnet3d(network: NetworkConfig, class_count: int) -> Classifier:
    """With `pretrained`, the network is ImageNet's ResNet-18 inflated along z."""
    return (ImagenetClassifier if network.pretrained else ResNet3d)(network, class_count)


def _build_block(spec: BlockSpec) -> ResidualBlock:
    def build_layer(inputs: int, kernel: int, stride: int) -> list[nn.Module]:
        return [StandardizedConv(inputs, spec.outputs, kernel, stride), build_group_norm(spec.outputs)]

    branch = nn.Sequential(
        *build_layer(spec.inputs, 3, spec.stride), nn.ReLU(inplace=True), *build_layer(spec.outputs, 3, 1)
    )
    projection = nn.Sequential(*build_layer(spec.inputs, 1, spec.stride)) if spec.needs_projection else None
    return ResidualBlock({"residual": branch}, projection)
