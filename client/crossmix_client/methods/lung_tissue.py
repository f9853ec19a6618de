"""Mixing partners for the opacity network, whose input is unmasked density and a mask.

Blending that input directly would put one chest's wall inside the other's lungs, where it resembles ground
glass. So a partner holds only lung tissue, and is mixed only into the lungs of the site's own scan.
"""

import torch
from torch import Tensor

from crossmix_common.config.network import NetworkConfig
from crossmix_common.models.inputs import InputEncoder, encode_density, get_input_encoder

PRIOR_WEIGHT = 0.01
"""Where a partner's lung fraction is below this, its density tends to the mean of its lungs."""

MIN_LUNG_VOXELS = 1e-6


def has_unmasked_input(network: NetworkConfig) -> bool:
    return get_input_encoder(network) is encode_density


def get_partner_encoder(network: NetworkConfig) -> InputEncoder:
    """Return an encoder whose output is zero outside the lungs."""
    return encode_lung_tissue if has_unmasked_input(network) else get_input_encoder(network)


def encode_lung_tissue(hu: Tensor, mask: Tensor) -> Tensor:
    """Like `encode_density`, with both channels zero in every voxel that is not wholly lung."""
    inputs = encode_density(hu, mask)
    return inputs * (inputs[:, 1:] == 1)


def insert_lung_tissue(inputs: Tensor, partners: Tensor) -> Tensor:
    """Return `inputs` with the density inside its lungs replaced by that of each partner.

    Args:
        inputs: [scan, rendering · (density, mask), z, y, x], from `encode_density`.
        partners: [partner, scan, 2, z, y, x], averages of `encode_lung_tissue`.

    Returns:
        [partner, scan, rendering · (density, mask), z, y, x]
    """
    density_sums, weights = partners.split(1, dim=2)
    totals = partners.sum((3, 4, 5), keepdim=True)
    mean_density = totals[:, :, :1] / totals[:, :, 1:].clamp_min(MIN_LUNG_VOXELS)
    tissue = (density_sums + PRIOR_WEIGHT * mean_density) / (weights + PRIOR_WEIGHT)
    density, mask = inputs.unflatten(1, (-1, 2)).unbind(2)
    replaced = density + mask * (tissue - density)
    return torch.stack([replaced, mask.expand_as(replaced)], dim=3).flatten(2, 3)
