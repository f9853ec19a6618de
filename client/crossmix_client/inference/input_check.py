"""Whether a model can judge a scan, from the scan's measurements and the model's training profile."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from crossmix_client.data.measurements import GAS_FLOOR_ML
from crossmix_common.models.profile import DataProfile, Measurement


@dataclass(frozen=True)
class Tolerance:
    """Factors beyond the training range, as (warning, refusal)."""

    description: str
    unit: str
    below: tuple[float, float]
    above: tuple[float, float]
    spread_exponents: tuple[float, float] = (1.0, 1.25)
    """For varied training data, the factors grow to the range's own ratio, raised to these powers."""


def _create_size_tolerance(description: str) -> Tolerance:
    """Half of an organ is refused. Fields of view differ by half between sites, and are not flagged."""
    return Tolerance(description, "mm", below=(1.3, 1.45), above=(1.6, 3))


TOLERANCES = {
    Measurement.SCAN_HEIGHT: Tolerance("scan length", "mm", below=(1.5, 2), above=(1.6, 4)),
    Measurement.SCAN_DEPTH: Tolerance("field of view, front to back", "mm", below=(1.5, 2), above=(1.6, 3)),
    Measurement.SCAN_WIDTH: Tolerance("field of view, right to left", "mm", below=(1.4, 1.8), above=(1.6, 3)),
    Measurement.GAS_VOLUME: Tolerance("gas inside the body", "ml", below=(2.5, 5), above=(2.5, 8)),
    Measurement.LUNG_HEIGHT: _create_size_tolerance("lung height"),
    Measurement.LUNG_DEPTH: _create_size_tolerance("lung depth"),
    Measurement.LUNG_WIDTH: _create_size_tolerance("lung width"),
    # Disease raises density and contrast, so no excess is refused, and a wide range is not extended.
    Measurement.LUNG_DENSITY: Tolerance("lung density", "g/l", (3, 8), (4, math.inf), (0, 0)),
    Measurement.LUNG_CONTRAST: Tolerance(
        "contrast within the lungs", "HU", (2.3, 3.2), (5, math.inf), (0, 0)
    ),
}

MAX_AIR_DENSITY_G_PER_L = 15
"""Even the most emphysematous lungs are denser at their median."""

MIN_VESSEL_CONTRAST_HU = 45


@dataclass(frozen=True)
class InputCheck:
    refusals: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def refusal_message(self) -> str:
        return (
            f"It is unlike the scans that the model was trained on: {'; '.join(self.refusals)}. "
            "Check that it is the right series and shows the whole region, or pass --score-unsuitable."
        )


def check_input(
    measurements: Mapping[Measurement, float], profile: DataProfile | None, *, score_unsuitable: bool = False
) -> InputCheck:
    """Compare a scan's `measurements` with `profile`.

    Args:
        profile: Of the model's training scans. Without one, the lungs are only checked for being tissue.
        score_unsuitable: Report the reasons for a refusal as warnings.
    """
    refusals, warnings = _compare_ranges(measurements, profile) if profile else _check_tissue(measurements)
    if score_unsuitable:
        return InputCheck((), (*refusals, *warnings))
    return InputCheck(tuple(refusals), tuple(warnings))


def _compare_ranges(
    measurements: Mapping[Measurement, float], profile: DataProfile
) -> tuple[list[str], list[str]]:
    refusals: list[str] = []
    warnings: list[str] = []
    for name, (low, high) in profile.ranges.items():
        if (value := measurements.get(name)) is None:
            continue
        tolerance = TOLERANCES[name]
        excess, factors = (low / value, tolerance.below) if value < low else (value / high, tolerance.above)
        warning_factor, refusal_factor = (
            max(factor, (high / low) ** exponent)
            for factor, exponent in zip(factors, tolerance.spread_exponents, strict=True)
        )
        if excess > warning_factor:
            bound = "at most " if name is Measurement.GAS_VOLUME and value == GAS_FLOOR_ML else ""
            (refusals if excess > refusal_factor else warnings).append(
                f"{tolerance.description} is {bound}{value:.0f} {tolerance.unit} "
                f"(typically {low:.0f} to {high:.0f} in training)"
            )
    return refusals, warnings


def _check_tissue(measurements: Mapping[Measurement, float]) -> tuple[list[str], list[str]]:
    if measurements.get(Measurement.LUNG_CONTRAST, math.inf) >= MIN_VESSEL_CONTRAST_HU:
        return [], []
    if measurements[Measurement.LUNG_DENSITY] <= MAX_AIR_DENSITY_G_PER_L:
        return ["the lungs hold only air, and no tissue"], []
    return [], ["the lungs are uniform, and show no vessels"]
