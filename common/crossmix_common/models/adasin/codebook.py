"""The codebook: clusters of slices, and a few principal components that approximate a style code.

Both are learned by gradient averaging, so they are the same at every site and cost no privacy budget there.
A site's own clusters would depend on each patient, and privacy noise would dominate a full-length code.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from crossmix_common.config.methods import AdasinConfig
from crossmix_common.models.adasin.layers import StyleCode
from crossmix_common.models.adasin.moco import FEATURES, compute_l1_distances
from crossmix_common.models.adasin.moments import DETAIL_SCALES
from crossmix_common.models.adasin.perceptual import get_style_length
from crossmix_common.models.adasin.sizes import AdasinSizes

PARAMETER_SCALE = 10
"""Raises the effective learning rate of the centre and the radius, which start far from their optimum."""

EMPTY_CLUSTER_WEIGHT = 0.2
"""Of the loss term that moves a centroid without slices towards its nearest slice."""

EPSILON = 1e-6


class Codebook(nn.Module):
    """k-medians of the slices' features, and principal components of their codes."""

    def __init__(self, sizes: AdasinSizes, settings: AdasinConfig) -> None:
        super().__init__()
        self.lengths = [
            sizes.structure,
            sizes.structure,
            sizes.texture,
            get_style_length(sizes),
            DETAIL_SCALES,
        ]
        length = sum(self.lengths)
        self.centroids = nn.Parameter(functional.normalize(torch.randn(settings.clusters, FEATURES)))
        self.centre = nn.Parameter(torch.zeros(length))
        self.directions = nn.Parameter(functional.normalize(torch.randn(settings.terms, length)))
        self.log_radius = nn.Parameter(torch.zeros(()))

    def compute_distances(self, features: Tensor) -> Tensor:
        """Return [slice, cluster] L1 distances."""
        return compute_l1_distances(features, self.centroids)

    def encode(self, code: StyleCode) -> Tensor:
        """Return [slice, term] coefficients, scaled so that a typical slice has a norm of one."""
        centred = torch.cat(code, dim=1) - PARAMETER_SCALE * self.centre
        return centred @ self._normalize_directions().T / (PARAMETER_SCALE * self.log_radius).exp()

    def decode(self, coefficients: Tensor) -> StyleCode:
        values = (
            PARAMETER_SCALE * self.centre
            + coefficients * (PARAMETER_SCALE * self.log_radius).exp() @ self._normalize_directions()
        )
        return StyleCode(*values.split(self.lengths, dim=1))

    def forward(self, features: Tensor, code: StyleCode) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            distances = self.compute_distances(features)
            clustering = distances.amin(1).mean() + EMPTY_CLUSTER_WEIGHT * distances.amin(0).mean()
            centred, directions = (
                torch.cat(code, dim=1) - PARAMETER_SCALE * self.centre,
                self._normalize_directions(),
            )
            coefficients = centred.detach() @ directions.T
            residual = (centred.detach() - coefficients @ directions).square().sum(1)
            norms = (centred.detach().square().sum(1) + EPSILON, coefficients.detach().norm(dim=1) + EPSILON)
            radius = (PARAMETER_SCALE * self.log_radius - norms[1].log()).square().mean()
            return clustering + centred.square().mean() + (residual / norms[0]).mean() + radius

    def _normalize_directions(self) -> Tensor:
        return functional.normalize(self.directions)
