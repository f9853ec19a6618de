"""The frozen networks of Mixing-AdaSIN, and the donor codes that they interpret."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from crossmix_common.core.device import to_device
from crossmix_common.models.adasin.codebook import Codebook
from crossmix_common.models.adasin.gan import Autoencoder
from crossmix_common.models.adasin.moco import MocoEncoder
from crossmix_common.models.adasin.perceptual import PerceptualNetwork
from crossmix_common.models.inputs import WINDOWS_HU, ScanBatch, build_network_input

MAX_AREA_RATIO = 10
"""Slices with this many times less lung than the largest one are left out of a scan's code."""


def to_slices(inputs: Tensor, batch: ScanBatch) -> Tensor:
    """Return [scan, z, 3, y, x]: the two windows of `inputs`, and the eroded mask."""
    mask = build_network_input(torch.full_like(batch.hu, int(WINDOWS_HU[0][1])), batch.mask)[:, :1]
    return torch.cat([inputs, mask], dim=1).transpose(1, 2)


@dataclass(frozen=True)
class AdasinNetworks:
    """The networks that are trained before any code is shared."""

    perceptual: PerceptualNetwork
    moco: MocoEncoder
    autoencoder: Autoencoder
    codebook: Codebook

    @classmethod
    def from_stages(cls, frozen_networks: Mapping[str, nn.Module]) -> Self:
        stages = ("perceiver", "contrast", "autoencoder", "summary")
        return cls(*(cast(Any, frozen_networks[stage]) for stage in stages))

    def compute_distances(self, slices: Tensor) -> Tensor:
        return self.codebook.compute_distances(self.moco.embed_slices(slices))

    @torch.no_grad()
    def compute_cluster_coefficients(self, batch: ScanBatch) -> Tensor:
        """Return one scan's [cluster, term] coefficients, from the slices nearest to each centroid."""
        (slices,) = to_slices(build_network_input(batch.hu, batch.mask), batch)
        areas = slices[:, -1].sum((1, 2))
        slices = slices[areas >= areas.max() / MAX_AREA_RATIO]
        distances = self.compute_distances(slices)
        nearest = distances.topk(max(1, len(slices) // distances.shape[1]), dim=0, largest=False).indices
        return self.codebook.encode(self.autoencoder.encode_style(slices, self.perceptual))[nearest].mean(0)


@dataclass(frozen=True)
class DonorCodes:
    """The codes that the sites shared. A donor is one class at one site."""

    coefficients: Tensor
    """[donor, cluster, term]"""

    probabilities: NDArray[np.float64]
    """Of each donor, the same at every site. Excluding a scan's own class would reveal that class."""

    def sample_coefficients(
        self, networks: AdasinNetworks, slices: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """Return [scan · slice, term]: the nearest cluster of a donor that is sampled for each scan."""
        donors = rng.choice(len(self.coefficients), len(slices), p=self.probabilities).repeat(slices.shape[1])
        return self.coefficients[
            to_device(donors, slices.device), networks.compute_distances(slices.flatten(0, 1)).argmin(1)
        ]
