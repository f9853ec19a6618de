"""A coarse description of training scans, against which a model checks its input."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field, model_validator

from crossmix_common.core.schema import FrozenModel

BINS_PER_DOUBLING = 6
"""Each bin edge is 12% above the one before."""


class Measurement(StrEnum):
    """Positive quantities, so that they can be binned and compared by ratio."""

    SCAN_HEIGHT = "scan_height_mm"
    SCAN_DEPTH = "scan_depth_mm"
    SCAN_WIDTH = "scan_width_mm"
    GAS_VOLUME = "gas_volume_ml"
    LUNG_HEIGHT = "lung_height_mm"
    LUNG_DEPTH = "lung_depth_mm"
    LUNG_WIDTH = "lung_width_mm"
    LUNG_DENSITY = "lung_density_g_per_l"
    LUNG_CONTRAST = "lung_contrast_hu"


def compute_bin_edge(index: int) -> float:
    return float(f"{2 ** (index / BINS_PER_DOUBLING):.3g}")


def widen_to_bin_edges(low: float, high: float) -> tuple[float, float]:
    """Return the narrowest pair of bin edges around the positive range from `low` to `high`."""
    return (
        compute_bin_edge(math.floor(math.log2(low) * BINS_PER_DOUBLING)),
        compute_bin_edge(math.ceil(math.log2(high) * BINS_PER_DOUBLING)),
    )


BinEdge = Annotated[float, Field(ge=1e-3, le=1e6)]


class DataProfile(FrozenModel):
    """It holds no count, sum or extreme, so the difference of two profiles gives no patient's value."""

    patient_minimum: Annotated[int, Field(ge=1)]
    """A lower bound on the patients behind each range."""

    ranges: dict[Measurement, tuple[BinEdge, BinEdge]]
    """From the lower to the upper quartile, widened to bin edges."""

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for name, (low, high) in self.ranges.items():
            edges = [compute_bin_edge(round(math.log2(value) * BINS_PER_DOUBLING)) for value in (low, high)]
            if low > high or edges != [low, high]:
                raise ValueError(f"{name}={low, high} is not an ascending pair of bin edges")
        return self


def merge_profiles(profiles: Iterable[DataProfile | None]) -> DataProfile | None:
    """Return the envelope of the measurements that all given profiles share, or None without any profile."""
    if not (present := [profile for profile in profiles if profile]):
        return None
    edges = {
        name: [edge for profile in present for edge in profile.ranges[name]]
        for name in Measurement
        if all(name in profile.ranges for profile in present)
    }
    return DataProfile(
        patient_minimum=min(profile.patient_minimum for profile in present),
        ranges={name: (min(values), max(values)) for name, values in edges.items()},
    )
