"""The interface of every classifier network."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from crossmix_common.models.inputs import InputEncoder


class Classifier(nn.Module, ABC):
    """A convolutional `body`, global pooling and a linear `head`.

    A classifier keeps no batch statistics: at a one-class site, those would be the class's statistics.

    Args:
        body: From [scan, 2, z, y, x] inputs to [scan, channel, z, y, x] feature maps.
        feature_count: The length of the vector that `pool_features` returns for a scan.
        class_count: The number of logits.
    """

    TEST_TIME_FLIPS: ClassVar[tuple[tuple[int, ...], ...]] = ()
    """Outside training, features are averaged over the input and its flips along each of these axis sets."""

    encode_input: InputEncoder
    """Builds `forward`'s input from prepared scans. `build_classifier` sets it from the configuration."""

    def __init__(self, body: nn.Module, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Linear(feature_count, class_count)
        # Uniform initial probabilities keep the first updates of one-class sites small.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    @abstractmethod
    def pool_features(self, maps: Tensor) -> Tensor:
        """Reduce the body's feature maps to [scan, feature], in float32."""

    def load_pretrained(self) -> None:
        """Load published weights, if the configuration names any. Only the coordinator calls this."""

    def forward(self, input: Tensor) -> Tensor:
        features = self.pool_features(self.body(input))
        if not self.training:
            for axes in self.TEST_TIME_FLIPS:
                features = features + self.pool_features(self.body(input.flip(axes)))
            features = features / (1 + len(self.TEST_TIME_FLIPS))
        with torch.autocast(input.device.type, enabled=False):
            return self.head(features)


def pool_mean_and_max(maps: Tensor) -> Tensor:
    """Return [scan, 2 · channel]. The mean responds to diffuse disease, and the maximum to one lesion."""
    voxels = maps.flatten(2).float()
    return torch.cat([voxels.mean(2), voxels.amax(2)], dim=1)
