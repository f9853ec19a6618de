"""The paired comparison of two models on the same patients."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from crossmix_common.config.reuse import Sha256
from crossmix_common.core.arrays import Floats
from crossmix_common.core.schema import FrozenModel, Name
from crossmix_common.evaluation.metrics import Z_95, ClassificationMetrics, Proportion

Difference = Annotated[float, Field(ge=-1, le=1)]


class AucDifference(FrozenModel):
    """The second model's AUC minus the first's, with DeLong's 95% interval and two-sided p-value."""

    value: Difference
    low: Difference
    high: Difference
    p_value: Proportion

    @classmethod
    def from_joint_histograms(cls, positives: Floats, negatives: Floats) -> Self:
        """Apply DeLong's test for correlated ROC curves to binned scores.

        Args:
            positives: Patient counts, as [first model's bin, second model's bin]. Bins ascend.
            negatives: The same for the patients of the other classes.
        """
        value, variance = 0.0, 0.0
        for counts, opposite, sign in ((positives, negatives, 1), (negatives, positives, -1)):
            # A placement is the fraction of the opposite class that scores lower, with ties as one half.
            first, second = (
                (marginal.cumsum() - marginal / 2) / marginal.sum()
                for marginal in (opposite.sum(1), opposite.sum(0))
            )
            differences = sign * (second[None, :] - first[:, None])
            value = float(np.average(differences, weights=counts))  # the same for both classes
            variance += np.average((differences - value) ** 2, weights=counts) / max(counts.sum() - 1, 1)
        error = float(np.sqrt(variance))
        low, high = np.clip([value - Z_95 * error, value + Z_95 * error], -1, 1)
        p_value = 2 * NormalDist().cdf(-abs(value) / error) if error else float(value == 0)
        return cls(value=np.clip(value, -1, 1), low=low, high=high, p_value=p_value)

    def __str__(self) -> str:
        p_value = f"p = {self.p_value:.3f}" if round(self.p_value, 3) else "p < 0.001"
        return f"{self.value:+.3f} ({self.low:+.3f} to {self.high:+.3f}), {p_value}"


class ModelComparison(FrozenModel):
    """A further model of an evaluation study against the first, on the patients whom both scored."""

    names: tuple[Name, Name]
    weights_sha256: tuple[Sha256, Sha256]
    sites: Sequence[Name]
    confounded: bool
    """Whether the site predicts the class among these patients."""
    scores: tuple[ClassificationMetrics, ClassificationMetrics] | None
    """None if no site could release any."""
    auc_differences: dict[Name, AucDifference]
    """One-vs-rest, by class. With two reported classes, only the positive or else the first one."""
