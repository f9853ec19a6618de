"""The base of MINI, Mixup and CutMix: sampling scans, partners and fractions, and labelling the mix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from crossmix_client.methods.base import BatchTransform
from crossmix_client.methods.exchanges.partners import Partners
from crossmix_client.methods.lung_tissue import has_unmasked_input, insert_lung_tissue
from crossmix_client.methods.plain import Plain
from crossmix_common.config.classes import Classes
from crossmix_common.config.methods import MiniConfig
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import to_device
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.inputs import ScanBatch, TrainingBatch, get_input_encoder

Fractions = NDArray[np.float32]
"""[source, scan]. The site's own scan is the first source."""


def resolve_precedence(study: StudyConfig, classes: Classes) -> tuple[int, ...]:
    """Return the indices of the classes that decide a hard label, highest priority first."""
    names = study.mini.precedence or ((study.positive,) if study.positive else ())
    if unknown := [name for name in names if name not in classes.trained]:
        raise CrossmixError(
            f"mini.precedence lists '{unknown[0]}', which no site holds. Use: {', '.join(classes.trained)}."
        )
    return tuple(map(classes.trained.index, names))


def to_hard_labels(soft: Tensor, precedence: tuple[int, ...]) -> Tensor:
    """Return one-hot labels: the first class of `precedence` that is present, or else the most probable."""
    chosen = soft.argmax(1)
    for index in reversed(precedence):
        chosen = torch.where(soft[:, index] > 0, index, chosen)
    return functional.one_hot(chosen, soft.shape[1]).to(soft.dtype)


def blend_sources(values: Tensor, fractions: Tensor) -> Tensor:
    """Return the sum over sources of [source, scan, …] `values`, weighted by [source, scan] `fractions`."""
    fractions = fractions.view(*fractions.shape, *(1,) * (values.dim() - 2))
    total = values[0] * fractions[0]
    for value, fraction in zip(values[1:], fractions[1:], strict=True):
        total.addcmul_(value, fraction)
    return total


@dataclass(frozen=True)
class MixingTransform(ABC):
    """Applies `base`, and then mixes scans with partners at `settings.probability`."""

    base: BatchTransform
    partners: TrainingBatch
    """At any resolution. `Partners` are sampled by their probabilities, and other batches uniformly."""

    settings: MiniConfig = field(default_factory=MiniConfig)
    precedence: tuple[int, ...] = ()
    """The result of `resolve_precedence`."""

    has_unmasked_input: bool = False
    """If so, `partners` come from `encode_lung_tissue`, and are mixed only inside the lungs."""

    @classmethod
    def from_study(
        cls, study: StudyConfig, classes: Classes, partners: TrainingBatch, base: BatchTransform | None = None
    ) -> Self:
        """Mix the output of `base`, or by default unchanged scans, as the study's network needs them."""
        return cls(
            base or Plain(get_input_encoder(study.network)),
            partners,
            study.mini,
            resolve_precedence(study, classes),
            has_unmasked_input(study.network),
        )

    @abstractmethod
    def mix_volumes(
        self, volumes: Tensor, fractions: Fractions, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Mix [source, scan, channel, z, y, x] volumes. Return the scans and their actual fractions."""

    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        examples, settings = self.base.transform_batch(batch, rng), self.settings
        selected = np.flatnonzero(rng.random(len(examples.inputs)) < settings.probability)
        if not len(selected):
            return examples
        device, shape = examples.inputs.device, (settings.volumes - 1, len(selected))
        probabilities = self.partners.probabilities if isinstance(self.partners, Partners) else None
        rows = to_device(selected, device)
        partner_indices = to_device(rng.choice(len(self.partners.inputs), shape, p=probabilities), device)
        requested = (1 - settings.own_share) * rng.dirichlet(np.ones(settings.volumes), len(selected)).T
        requested[0] += settings.own_share
        volumes = self._stack_sources(examples.inputs[rows], partner_indices)
        mixed, fractions = self.mix_volumes(volumes, requested.astype(np.float32), rng)
        targets = torch.cat([examples.target[rows][None], self.partners.target[partner_indices]])
        target = blend_sources(targets, fractions)
        if settings.labels == "hard":
            target = to_hard_labels(target, self.precedence)
        return TrainingBatch(
            examples.inputs.index_copy_(0, rows, mixed), examples.target.index_copy(0, rows, target)
        )

    def _stack_sources(self, inputs: Tensor, partner_indices: Tensor) -> Tensor:
        """Return [source, scan, channel, z, y, x]. All renderings of a scan get the same partners."""
        partners = functional.interpolate(
            self.partners.inputs[partner_indices.flatten()], inputs.shape[2:], mode="trilinear"
        ).unflatten(0, partner_indices.shape)
        if self.has_unmasked_input:
            partners = insert_lung_tissue(inputs, partners)
        else:
            partners = partners.repeat(1, 1, inputs.shape[1] // partners.shape[2], 1, 1, 1)
        return torch.cat([inputs[None], partners])
