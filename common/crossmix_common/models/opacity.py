"""The opacity network: small trained layers on `OpacityMaps`, pooled over the lung's most abnormal cells.

It sees neither the chest's shape nor a cell's position, so it cannot learn a site's scan coverage.
"""

from typing import cast

import torch
from torch import Tensor, nn

from crossmix_common.config.network import NetworkConfig
from crossmix_common.models.classifier import Classifier
from crossmix_common.models.opacity_maps import CHANNEL_COUNT, OpacityMaps
from crossmix_common.models.textures import TEXTURE_COUNT, TextureMaps

TOP_FRACTIONS = (1 / 768, 1 / 96)
"""Of the grid's cells, in rising order: about 17 mL for one lesion, and 140 mL for widespread disease."""

TRAINING_DILUTION = 2
"""Training pools this many times more cells, so that disease milder than the sites' own is still detected."""

CPU_CHUNK_SIZE = 4
"""Scans whose intermediate maps fit a processor's cache."""


class CellLayer(nn.Linear):
    """A linear layer and a ReLU over the channels of each cell."""

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        weights = self.weight.expand(input.shape[0], -1, -1)
        return (
            torch.baddbmm(self.bias[:, None], weights, input.flatten(2)).unflatten(2, input.shape[2:]).relu()
        )


class OpacityBody(nn.Module):
    def __init__(self, network: NetworkConfig) -> None:
        super().__init__()
        self.maps = OpacityMaps()
        self.textures = TextureMaps() if network.pretrained else None
        input_count, width = CHANNEL_COUNT + TEXTURE_COUNT * network.pretrained, network.cell_width
        self.layers = nn.Sequential(CellLayer(input_count, width), CellLayer(width, width))

    def forward(self, input: Tensor) -> Tensor:
        chunks = input.split(CPU_CHUNK_SIZE) if self.training and input.is_cpu else [input]
        features, lung_fraction = map(torch.cat, zip(*map(self._compute_features, chunks), strict=True))
        return self.layers(features) * lung_fraction

    def _compute_features(self, input: Tensor) -> tuple[Tensor, Tensor]:
        features, lung_fraction = self.maps(input)
        if self.textures:
            features = torch.cat([features, self.textures(input, lung_fraction)], dim=1)
        return features, lung_fraction


class OpacityNetwork(Classifier):
    def __init__(self, network: NetworkConfig, class_count: int) -> None:
        super().__init__(OpacityBody(network), len(TOP_FRACTIONS) * network.cell_width, class_count)

    def load_pretrained(self) -> None:
        if textures := cast(OpacityBody, self.body).textures:
            textures.load_pretrained()

    def pool_features(self, maps: Tensor) -> Tensor:
        """Return each channel's mean over its largest values, for each of `TOP_FRACTIONS`."""
        cells = maps.flatten(2).float()
        cell_count = cells.shape[2] * (TRAINING_DILUTION if self.training else 1)
        counts = [max(1, round(fraction * cell_count)) for fraction in TOP_FRACTIONS]
        largest = cells.topk(counts[-1]).values
        return torch.cat([largest[..., :count].mean(2) for count in counts], dim=1)
