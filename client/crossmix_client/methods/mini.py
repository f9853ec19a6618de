"""Mix-and-Interpolate (Li et al. 2022), with partners from other sites."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.exchanges.partners import read_partners
from crossmix_client.methods.mixing import Fractions, MixingTransform, blend_sources
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import to_device

MIN_RANGE = 1e-6


def mix_and_interpolate(
    volumes: Tensor,
    fractions: Tensor,
    depth: int,
    *,
    fusion: str = "trilinear",
    unification: str = "nearest",
    stretch: bool = True,
) -> Tensor:
    """Mix [source, scan, channel, z, y, x] `volumes` by [source, scan] `fractions`.

    The paper interleaves the weighted slices and halves them λ − 1 times. The first halving is Mixup, and
    the later steps are linear along z, so they are one matrix product.

    Args:
        depth: The paper's λ.
        fusion: The interpolation mode of the halvings. `nearest` keeps only the last source.
        unification: The interpolation mode that restores the slice count.
        stretch: Rescale each channel to the mean of the sources' ranges.
    """
    mixed = (
        blend_sources(volumes[-1:], fractions[-1:])
        if fusion == "nearest"
        else blend_sources(volumes, fractions)
    )
    resampling = _build_resampling_matrix(mixed.shape[2], depth, fusion, unification, mixed.device)
    flat = (resampling @ mixed.flatten(3)).flatten(2)
    if stretch:
        sources = volumes.flatten(3)
        low, high = flat.amin(2, keepdim=True), flat.amax(2, keepdim=True)
        new_low, new_high = sources.amin(3, keepdim=True).mean(0), sources.amax(3, keepdim=True).mean(0)
        flat = torch.addcmul(new_low, flat - low, (new_high - new_low) / (high - low).clamp_min(MIN_RANGE))
    return flat.view(mixed.shape)


@cache
def _build_resampling_matrix(
    slices: int, depth: int, fusion: str, unification: str, device: torch.device
) -> Tensor:
    """Return the [slice, slice] matrix of the halvings after the first, and the final upsampling."""
    matrix = torch.eye(slices)[None, :, :, None, None]
    for halving in range(1, depth - 1):
        matrix = functional.interpolate(matrix, (max(slices >> halving, 1), 1, 1), mode=fusion)
    matrix = functional.interpolate(matrix, (slices, 1, 1), mode=unification)
    return matrix[0, :, :, 0, 0].T.contiguous().to(device)


class Mini(MixingTransform):
    def mix_volumes(
        self, volumes: Tensor, fractions: Fractions, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        device_fractions = to_device(fractions, volumes.device)
        options = self.settings.model_dump(include={"depth", "fusion", "unification", "stretch"})
        return mix_and_interpolate(volumes, device_fractions, **options), device_fractions


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    return Mini.from_study(study, cohort.classes, read_partners(peers, study.partners, cohort))
