"""The GAN form of Mixing-AdaSIN (Kang et al. 2021) across sites: the transform of each stage."""

import copy
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.adasin_networks import AdasinNetworks, DonorCodes, to_slices
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.exchanges.codes import read_donor_codes
from crossmix_client.methods.plain import Plain
from crossmix_client.methods.restyle import Restyle
from crossmix_client.privacy.policy import RequestRejectedError
from crossmix_common.config.methods import AdasinConfig, RestyleConfig
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import to_device
from crossmix_common.models.adasin.gan import Gan, add_weight_deltas
from crossmix_common.models.adasin.moco import MocoEncoder, compute_l1_distances
from crossmix_common.models.inputs import (
    ScanBatch,
    TrainingBatch,
    flip_and_shift,
)
from crossmix_common.protocol.messages.setup import RejectionCode

VIEW_BLUR = 0.8
"""The widest blur of the augmented views, as a Gaussian's sigma in voxels."""
EXCLUSION_DISTANCE = 1e3
"""Exceeds any distance between features."""
MIN_LUNG_AREA = 1e-6
RENDERED_FRACTION = 0.5


def _sample_slices(slices: Tensor, slice_count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the scan and slice indices of `slice_count` slices of each scan, weighted by lung area."""
    areas = slices[:, :, -1].sum((2, 3)).double().cpu().numpy() + MIN_LUNG_AREA
    slice_indices = np.concatenate(
        [rng.choice(len(area), slice_count, p=area / area.sum()) for area in areas]
    )
    return to_device(np.arange(len(areas)).repeat(slice_count), slices.device), to_device(
        slice_indices, slices.device
    )


def _pack_slices(*slices: Tensor, target: Tensor | None = None) -> TrainingBatch:
    """Return the slices as volumes of depth one, concatenated along the channels."""
    inputs = torch.cat(slices, dim=1).unsqueeze(2)
    return TrainingBatch(inputs, inputs.new_zeros(len(inputs), 1) if target is None else target)


@dataclass(frozen=True)
class MocoViewTransform:
    """Two random renderings of each slice, so that MoCo's features depend on anatomy and not on style."""

    render: BatchTransform
    slice_count: int

    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        first, second = (to_slices(self.render.transform_batch(batch, rng).inputs, batch) for _ in range(2))
        indices = _sample_slices(first, self.slice_count, rng)
        return _pack_slices(first[indices], flip_and_shift(second[indices].unsqueeze(2), rng).squeeze(2))


@dataclass(frozen=True)
class SlicePairTransform:
    """Pairs each sampled slice with its nearest neighbour in the batch's other scans.

    A site may have one scanner, so `RENDERED_FRACTION` of those scans get a random style.
    """

    render: BatchTransform
    slice_count: int
    moco: MocoEncoder

    @torch.no_grad()
    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        originals = to_slices(Plain().transform_batch(batch, rng).inputs, batch)
        rendered = to_slices(self.render.transform_batch(batch, rng).inputs, batch)
        is_original = to_device(
            rng.random((len(originals), 1, 1, 1, 1)) < 1 - RENDERED_FRACTION, originals.device
        )
        candidates = torch.where(is_original, originals, rendered).flatten(0, 1)
        scans, slice_indices = _sample_slices(originals, self.slice_count, rng)
        distances = compute_l1_distances(
            self.moco.embed_slices(originals[scans, slice_indices]), self.moco.embed_slices(candidates)
        )
        source_scans = torch.arange(len(candidates), device=originals.device) // originals.shape[1]
        distances += EXCLUSION_DISTANCE * (source_scans == scans[:, None])
        return _pack_slices(originals[scans, slice_indices], candidates[distances.argmin(1)])


@dataclass(frozen=True)
class SliceTransform:
    slice_count: int

    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        originals = to_slices(Plain().transform_batch(batch, rng).inputs, batch)
        return _pack_slices(originals[_sample_slices(originals, self.slice_count, rng)])


@dataclass(frozen=True)
class DonorPairTransform:
    """Sampled slices, with a donor's coefficients as their targets."""

    slice_count: int
    networks: AdasinNetworks
    donors: DonorCodes

    @torch.no_grad()
    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        slices = SliceTransform(self.slice_count).transform_batch(batch, rng).inputs.squeeze(2)
        return _pack_slices(
            slices, target=self.donors.sample_coefficients(self.networks, slices[:, None], rng)
        )


class Adasin:
    """Replaces scans with generated ones at `settings.probability`. Labels are unchanged.

    Args:
        weight_deltas: The result of the `generator` stage, which is added to the autoencoder's weights.
    """

    def __init__(
        self, networks: AdasinNetworks, weight_deltas: Gan, donors: DonorCodes, settings: AdasinConfig
    ) -> None:
        self.networks, self.donors, self.settings = networks, donors, settings
        self._generator = copy.deepcopy(networks.autoencoder.gan.generator)
        self._generator.load_state_dict(add_weight_deltas(self._generator, weight_deltas.generator))

    @torch.no_grad()
    def generate_scan(self, scan: Tensor, coefficients: Tensor) -> Tensor:
        """Return [window, z, y, x], from [z, 3, y, x] slices and their [z, term] coefficients."""
        structure, mask = self.networks.autoencoder.encoder.encode_structure(scan), scan[:, -1:]
        generated = self._generator(structure, scan, self.networks.codebook.decode(coefficients))
        return generated[:, :-1].clamp_min(0).minimum(mask).transpose(0, 1)

    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        renderings = [self._render_batch(batch, rng) for _ in range(self.settings.renderings)]
        return TrainingBatch(torch.cat(renderings, dim=1), batch.target)

    @torch.no_grad()
    def _render_batch(self, batch: ScanBatch, rng: np.random.Generator) -> Tensor:
        inputs = Plain().transform_batch(batch, rng).inputs
        for windows, scan in zip(inputs, to_slices(inputs, batch), strict=True):
            if rng.random() < self.settings.probability:
                coefficients = self.donors.sample_coefficients(self.networks, scan[None], rng)
                windows.copy_(self.generate_scan(scan, coefficients))
        return inputs


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    if stage.uses_dp_sgd:
        raise RequestRejectedError(
            RejectionCode.POLICY,
            "adasin.form='gan' keeps slices between steps, which dp_sgd cannot account for. "
            "Use adasin.form='features', or another method.",
        )
    settings, frozen = study.adasin, stage.frozen_networks
    augmentation = Restyle(
        RestyleConfig(strength=study.restyle.strength, blur=VIEW_BLUR, trim=False, consistency=0)
    )
    match stage.name:
        case "contrast":
            return MocoViewTransform(augmentation, settings.slices)
        case "autoencoder":
            return SlicePairTransform(augmentation, settings.slices, cast(MocoEncoder, frozen["contrast"]))
        case "summary":
            return SliceTransform(settings.slices)
    networks = AdasinNetworks.from_stages(frozen)
    donors = read_donor_codes(peers.payloads.values(), settings, cohort)
    if stage.name == "generator":
        return DonorPairTransform(settings.slices, networks, donors)
    return Adasin(networks, cast(Gan, frozen["generator"]), donors, settings)
