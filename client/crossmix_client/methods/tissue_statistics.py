"""AdaSIN on the opacity network's excess density, with the statistics of disease-free tissue."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from crossmix_common.models.opacity_maps import compute_excess, compute_interior

CODE_SHAPE = (2, 2)
"""A scan's code is its scaled [(mean, log sd), (interior, periphery)] of excess density."""

TYPICAL_MEAN_HU = 15.0
TYPICAL_SD_HU = 33.0
"""The statistics of a code of zero."""

MEAN_UNIT_HU = 10.0
LOG_SD_UNIT = 0.3
"""The changes that correspond to one unit of a code."""

OPACITY_SCALE_HU = 100.0
"""A voxel this far above the baseline has half weight in the statistics, and a denser one almost none."""

NORMAL_RANGE_SDS = 2.5
"""Only this much of a voxel's deviation is rescaled, so a lesion keeps its contrast."""

MIN_SD_HU = 1.0
MIN_VOXEL_COUNT = 1e-6


@dataclass(frozen=True)
class TissueStatistics:
    """Excess density, and its moments in each zone of the lung. The periphery holds the chest wall's blur."""

    excess_hu: Tensor
    """[scan, z, y, x], at half the input's resolution in plane."""
    zones: Tensor
    """[scan, zone, z, y, x] fractions, which sum to one over the zones."""
    codes: Tensor
    """[scan, *CODE_SHAPE]"""

    @classmethod
    def from_inputs(cls, inputs: Tensor) -> Self:
        """Measure the output of `encode_density`."""
        excess_hu, aerated, mask = compute_excess(inputs)
        interior = compute_interior(mask)
        zones = torch.stack([interior, 1 - interior], dim=1)
        is_normal = aerated / (1 + (excess_hu.clamp_min(0) / OPACITY_SCALE_HU).square().square())
        weights, values = (zones * is_normal[:, None]).flatten(2), excess_hu.flatten(1)[..., None]
        weights = weights / weights.sum(2, keepdim=True).clamp_min(MIN_VOXEL_COUNT)
        mean, mean_square = (weights @ torch.cat([values, values.square()], dim=2)).unbind(2)
        sd = (mean_square - mean.square()).clamp_min(MIN_SD_HU**2).sqrt()
        codes = [(mean - TYPICAL_MEAN_HU) / MEAN_UNIT_HU, (sd / TYPICAL_SD_HU).log() / LOG_SD_UNIT]
        return cls(excess_hu, zones, torch.stack(codes, dim=1))

    def compute_change_hu(self, donor_codes: Tensor) -> Tensor:
        """Return what σ₂·(x − μ₁)/σ₁ + μ₂ adds to `excess_hu`, given each scan's donor."""
        (mean, sd), (donor_mean, donor_sd) = map(self._decode_to_maps, (self.codes, donor_codes))
        deviations = ((self.excess_hu - mean) / sd).clamp(-NORMAL_RANGE_SDS, NORMAL_RANGE_SDS)
        return donor_mean - mean + deviations * (donor_sd - sd)

    def _decode_to_maps(self, codes: Tensor) -> tuple[Tensor, ...]:
        """Return the mean and the sd at each voxel, in HU."""
        mean = TYPICAL_MEAN_HU + MEAN_UNIT_HU * codes[:, 0]
        sd = TYPICAL_SD_HU * (LOG_SD_UNIT * codes[:, 1]).exp()
        maps = torch.stack([mean, sd], dim=1) @ self.zones.flatten(2)
        return maps.unflatten(2, self.excess_hu.shape[1:]).unbind(1)
