"""Generating a slice with another's texture, and its losses."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from crossmix_common.config.methods import AdasinConfig
from crossmix_common.models.adasin.layers import DETAIL_GAIN, Discriminator, Encoder, Generator, StyleCode
from crossmix_common.models.adasin.moments import compute_log_detail
from crossmix_common.models.adasin.perceptual import PerceptualNetwork
from crossmix_common.models.adasin.sizes import AdasinSizes

PENALTY_STEP = 0.03
PENALTY_WEIGHT = 0.1
"""The weight of the discriminator's gradient penalty, which is estimated by a finite difference."""


class Gan(nn.Module):
    """The generator and its discriminator, with one loss whose gradient trains each against the other."""

    def __init__(self, sizes: AdasinSizes, settings: AdasinConfig) -> None:
        super().__init__()
        self.settings = settings
        self.generator, self.discriminator = Generator(sizes), Discriminator(sizes)

    def forward(
        self, slices: Tensor, structure: Tensor, code: StyleCode, real: Tensor, perceptual: PerceptualNetwork
    ) -> Tensor:
        settings, generated = self.settings, self.generator(structure, slices, code)
        expected, expected_style = perceptual(slices)[0], code.style.exp()
        content, style = perceptual(generated)
        # The discriminator's weights get no gradient from the generator's loss.
        detached = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
        adversarial_loss = functional.softplus(
            -functional_call(self.discriminator, detached, (generated,))
        ).mean()
        return (
            settings.content_weight * _compute_relative_error(content, expected)
            + settings.style_weight * _compute_relative_error(style.exp(), expected_style)
            + settings.detail_weight
            * functional.mse_loss(compute_log_detail(generated), code.detail / DETAIL_GAIN)
            + settings.pixel_weight * functional.avg_pool2d(generated - slices, 2)[:, :-1].abs().mean()
            + settings.adversarial_weight * adversarial_loss
            + self._compute_discriminator_loss(real, generated.detach())
        )

    def _compute_discriminator_loss(self, real: Tensor, generated: Tensor) -> Tensor:
        # The generated slices' detail serves as the direction, so no random numbers are needed.
        direction = generated - functional.avg_pool2d(generated, 3, 1, 1)
        direction = direction / (direction.square().mean((1, 2, 3), keepdim=True) + 1e-8).sqrt()
        true, perturbed, false = self.discriminator(
            torch.cat([real, real + PENALTY_STEP * direction, generated])
        ).chunk(3)
        penalty = ((perturbed - true) / PENALTY_STEP).square().mean()
        return (
            functional.softplus(-true).mean() + functional.softplus(false).mean() + PENALTY_WEIGHT * penalty
        )


def _compute_relative_error(values: Tensor, expected: Tensor) -> Tensor:
    """Return the relative mean squared error, so that loss weights suit any perceptual network."""
    errors = (values - expected).square().flatten(1).mean(1)
    return (errors / (expected.square().flatten(1).mean(1) + 1e-6)).mean()


class Autoencoder(nn.Module):
    def __init__(self, sizes: AdasinSizes, settings: AdasinConfig) -> None:
        super().__init__()
        self.encoder, self.gan = Encoder(sizes), Gan(sizes, settings)

    def encode_style(self, slices: Tensor, perceptual: PerceptualNetwork) -> StyleCode:
        return self.encoder.encode_style(slices, perceptual(slices)[1])

    def forward(self, first: Tensor, second: Tensor, perceptual: PerceptualNetwork) -> Tensor:
        """Return the loss of generating `first` with the texture of `second`."""
        return self.gan(
            first,
            self.encoder.encode_structure(first),
            self.encode_style(second, perceptual),
            second,
            perceptual,
        )


def add_weight_deltas(base: nn.Module, change: nn.Module) -> dict[str, Tensor]:
    """Return the weights of `base` plus `change`, so that a zero-initialized stage continues another."""
    pairs = zip(base.named_parameters(), change.parameters(), strict=True)
    return {name: weight + step for (name, weight), step in pairs}
