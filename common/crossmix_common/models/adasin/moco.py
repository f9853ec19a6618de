"""The slice encoder that finds similar slices, trained by momentum contrast (MoCo, He et al. 2020)."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from crossmix_common.models.adasin.sizes import AdasinSizes
from crossmix_common.models.inputs import WINDOWS_HU

FEATURES = 32
QUEUE_LENGTH = 256
MOMENTUM = 0.95
TEMPERATURE = 0.2


class MocoEncoder(nn.Module):
    """The key encoder and the queue are buffers, so they stay at each site.

    Negatives then come from the same site, so scanner features do not reduce the loss.
    """

    keys: Tensor
    queue: Tensor
    key_update_rate: Tensor

    def __init__(self, sizes: AdasinSizes) -> None:
        super().__init__()
        layers, inputs = nn.Sequential(), len(WINDOWS_HU) + 1
        for level in range(sizes.halvings + 2):
            outputs = sizes.width << min(level, 2)
            layers.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()])
            inputs = outputs
        layers.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * inputs, inputs), nn.ReLU()])
        self.encoder = layers.append(nn.Linear(inputs, FEATURES))
        self.register_buffer("keys", torch.zeros(sum(p.numel() for p in layers.parameters())))
        self.register_buffer("queue", torch.zeros(QUEUE_LENGTH, FEATURES))
        self.register_buffer("key_update_rate", torch.ones(()))  # the first step copies the encoder

    def embed_slices(self, slices: Tensor) -> Tensor:
        return functional.normalize(self.encoder(slices).float())

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """The loss on two views of each slice."""
        with torch.no_grad():
            named = dict(self.encoder.named_parameters())
            self.keys.lerp_(torch.cat([p.flatten() for p in named.values()]), self.key_update_rate)
            self.key_update_rate.fill_(1 - MOMENTUM)
            parts = self.keys.split([p.numel() for p in named.values()])
            key_weights = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
            keys = functional.normalize(functional_call(self.encoder, key_weights, (second,)).float())
            keys = torch.cat([keys, self.queue])
            self.queue.copy_(keys[:QUEUE_LENGTH])
        logits = self.embed_slices(first) @ keys.T / TEMPERATURE
        return functional.cross_entropy(logits, torch.arange(len(first), device=first.device))


def compute_l1_distances(features: Tensor, others: Tensor) -> Tensor:
    return (features[:, None] - others).abs().sum(2)
