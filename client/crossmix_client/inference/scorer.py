"""A model as one torch module, from a prepared scan to probabilities. This is what is exported."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from crossmix_common.config import migrations
from crossmix_common.config.network import NetworkConfig
from crossmix_common.models.registry import build_classifier


class Scorer(nn.Module):
    """Takes no class names, since a MONAI config evaluates any text that starts with `$`.

    Args:
        architecture: The `network` table of model.json.
        outputs: The number of trained classes.
        positive: The index of the positive class. If given, the output is [positive, all others].
    """

    def __init__(self, architecture: Mapping[str, Any], outputs: int, positive: int | None = None) -> None:
        super().__init__()
        self.network = build_classifier(
            NetworkConfig.validate_input(
                migrations.migrate_table("network", architecture), "The architecture"
            ),
            outputs,
        )
        self.positive = positive
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that a runtime that omits `eval()` gets the same output."""
        return super().train(False)

    def forward(self, scan: Tensor) -> Tensor:
        """From [scan, (HU, mask), z, y, x] to [scan, reported class]."""
        probabilities = self.network(self.network.encode_input(scan[:, 0], scan[:, 1])).softmax(1)
        if self.positive is None:
            return probabilities
        positive = probabilities[:, self.positive]
        return torch.stack([positive, 1 - positive], dim=1)
