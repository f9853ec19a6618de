"""The ResNet topology (He et al. 2016), for any convolution layer."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from crossmix_common.config.network import NetworkConfig

MAX_GROUPS = 8
MIN_CHANNELS_PER_GROUP = 4


class BlockSpec(NamedTuple):
    stage: int
    position: int
    """Within the stage, from 0."""
    inputs: int
    outputs: int
    stride: int

    @property
    def needs_projection(self) -> bool:
        return self.stride > 1 or self.inputs != self.outputs


def iter_block_specs(network: NetworkConfig) -> Iterator[BlockSpec]:
    """Yield the blocks after a stem of `widths[0]` channels. Each stage after the first halves the grid."""
    inputs = network.widths[0]
    for stage, (width, count) in enumerate(zip(network.widths, network.blocks, strict=True)):
        for position in range(count):
            yield BlockSpec(stage, position, inputs, width, stride=2 if stage > 0 and position == 0 else 1)
            inputs = width


def get_output_channels(network: NetworkConfig) -> int:
    return [network.widths[0], *(spec.outputs for spec in iter_block_specs(network))][-1]


def build_group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(min(MAX_GROUPS, channels // MIN_CHANNELS_PER_GROUP), channels)


class ResidualBlock(nn.Module):
    """ReLU of the branch plus the shortcut.

    Args:
        branch: Layers in order. Their names are part of the stored weight keys.
        projection: The shortcut's layer, or None for the identity.
    """

    def __init__(self, branch: Mapping[str, nn.Module], projection: nn.Module | None) -> None:
        super().__init__()
        for name, layer in branch.items():
            self.add_module(name, layer)
        self.shortcut = nn.Identity() if projection is None else projection

    def forward(self, input: Tensor) -> Tensor:
        *branch, shortcut = self.children()
        output = input
        for layer in branch:
            output = layer(output)
        return (output + shortcut(input)).relu_()
