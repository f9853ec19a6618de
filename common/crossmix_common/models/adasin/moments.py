"""Channel statistics within the mask, so that they do not depend on how much lung a slice holds."""

import torch
from torch import Tensor
from torch.nn import functional

MIN_VARIANCE = 1e-4
MIN_DETAIL = 1e-3
TYPICAL_DETAIL = 0.02
DETAIL_SCALES = 2


def compute_moments(maps: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """μ and σ of [slice, channel, y, x] maps, as [slice, channel]. The mask may be finer than the maps."""
    weights = functional.adaptive_avg_pool2d(mask.float(), (maps.shape[2], maps.shape[3])) + 1e-4
    weights = weights / weights.sum((2, 3), keepdim=True)
    mean = (maps * weights).sum((2, 3))
    variance = ((maps - mean[..., None, None]).square() * weights).sum((2, 3))
    return mean, (variance + MIN_VARIANCE).sqrt()


def compute_log_detail(slices: Tensor) -> Tensor:
    """[slice, scale]: the size of the finest detail, away from the mask's rim. Mostly, that is noise."""
    windows, inside = slices[:, :-1].float(), -functional.max_pool2d(-slices[:, -1:].float(), 5, 1, 2)
    sizes = []
    for _ in range(DETAIL_SCALES):
        smooth = functional.avg_pool2d(windows, 3, 1, 1, count_include_pad=False)
        sizes.append(((windows - smooth).abs() * inside).sum((1, 2, 3)) / (inside.sum((1, 2, 3)) + 1))
        windows = smooth
    return ((torch.stack(sizes, dim=1) + MIN_DETAIL) / TYPICAL_DETAIL).log()


def apply_adasin(structure: Tensor, mask: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
    """σ(s₂)·(s₁ − μ(s₁))/σ(s₁) + μ(s₂), which needs only the statistics of s₂."""
    own_mean, own_sd = compute_moments(structure, mask)
    return (structure - own_mean[..., None, None]) * (sd / own_sd)[..., None, None] + mean[..., None, None]
