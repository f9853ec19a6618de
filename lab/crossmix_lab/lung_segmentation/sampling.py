"""Random parameters and fields for a batch of volumes, drawn on the training device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Sampler:
    """Every result broadcasts against [batch, channel, z, y, x]."""

    batch_size: int
    shape: tuple[int, int, int]
    spacing_mm: tuple[float, float, float]
    device: torch.device

    def draw_uniform(self, low: float, high: float, channel_count: int = 1) -> Tensor:
        return torch.empty(self.batch_size, channel_count, 1, 1, 1, device=self.device).uniform_(low, high)

    def draw_normal(self, sigma: float, channel_count: int = 1) -> Tensor:
        return torch.empty(self.batch_size, channel_count, 1, 1, 1, device=self.device).normal_(0, sigma)

    def draw_flag(self, probability: float) -> Tensor:
        """Return 1.0 with `probability`, and otherwise 0.0."""
        return torch.empty(self.batch_size, 1, 1, 1, 1, device=self.device).bernoulli_(probability)

    def draw_sign(self, negative_probability: float = 0.5) -> Tensor:
        return 1 - 2 * self.draw_flag(negative_probability)

    def draw_field(self, wavelength_mm: float, channel_count: int = 1) -> Tensor:
        """Return smooth noise with a standard deviation of about 1 and knots `wavelength_mm` apart."""
        knot_counts = [
            round(n * mm / wavelength_mm) + 2 for n, mm in zip(self.shape, self.spacing_mm, strict=True)
        ]
        knots = 1.8 * torch.randn(self.batch_size, channel_count, *knot_counts, device=self.device)
        return F.interpolate(knots, self.shape, mode="trilinear", align_corners=True)

    def get_coordinates_mm(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return z, y and x, relative to the center of the grid."""
        z, y, x = (
            (torch.arange(n, device=self.device) - (n - 1) / 2) * mm
            for n, mm in zip(self.shape, self.spacing_mm, strict=True)
        )
        return z.view(1, 1, -1, 1, 1), y.view(1, 1, 1, -1, 1), x.view(1, 1, 1, 1, -1)


def smooth_step(distance: Tensor, width: float | Tensor) -> Tensor:
    """Rise linearly from 0 to 1 over `width`, centered where `distance` is 0."""
    return (distance / width).add_(0.5).clamp_(0, 1)
