"""Random changes at the lung's surface, which `restyle` makes for networks that see masked windows."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from crossmix_common.core.device import to_device

BLEED_HU = 1200
"""A little over the density step from lung to chest wall."""


def add_wall_bleed(hu: Tensor, mask: Tensor, rng: np.random.Generator, strength: float = 1.0) -> Tensor:
    """Let more or less of the chest wall blur into the lungs, along z, in plane and in their edge voxels.

    The wall is far denser than ground glass, so what a filter leaves unmatched there would mark the scanner.
    """
    wall = 1 - _to_float(mask) / 255
    amounts = BLEED_HU * strength * rng.uniform(-1, 1, (3, len(hu), 1, 1, 1))
    axial, in_plane, edge = to_device(amounts.astype(np.float32), hu.device)
    hu = torch.addcmul(hu, wall, 0.4 * edge - axial - in_plane)
    return hu.addcmul_(_blur_along_z(wall, 1), axial).addcmul_(_blur_in_plane(wall, 1.3), in_plane)


def trim_mask(mask: Tensor, rng: np.random.Generator, strength: float = 1.0) -> Tensor:
    """Round the mask's corners off, as a soft scanner does. It never grows, which would show the wall."""
    mask = _to_float(mask)
    level = to_device(255 * rng.uniform(0.2, 0.5, (len(mask), 1, 1, 1)), mask.device).to(mask.dtype)
    rounded = _blur_in_plane(_blur_along_z(mask, 1.5), 1.5).sub_(level).mul_(2).clamp_min_(0)
    return mask.lerp(rounded.minimum(mask), min(strength, 1))


def _to_float(mask: Tensor) -> Tensor:
    """Half precision holds a mask's 256 levels, and a GPU blurs it several times faster."""
    return mask.half() if mask.is_cuda else mask.float()


def _blur_along_z(volumes: Tensor, sigma: float) -> Tensor:
    return (
        _build_blur_matrix(volumes.shape[1], sigma, volumes.device, volumes.dtype) @ volumes.flatten(2)
    ).view_as(volumes)


def _blur_in_plane(volumes: Tensor, sigma: float) -> Tensor:
    y, x = (_build_blur_matrix(side, sigma, volumes.device, volumes.dtype) for side in volumes.shape[2:])
    return y @ volumes @ x.T


@cache
def _build_blur_matrix(side: int, sigma: float, device: torch.device, kind: torch.dtype) -> Tensor:
    """[voxel, voxel]: a Gaussian along one axis."""
    distance = (torch.arange(side)[:, None] - torch.arange(side)) / sigma
    weights = torch.exp(-(distance**2) / 2) * (distance.abs() < 4)  # denormal tails are slow
    return (weights / weights.sum(1, keepdim=True)).to(device, kind)
