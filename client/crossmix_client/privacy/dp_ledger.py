"""The DP-SGD steps that a site has taken, and their cost by Opacus's Rényi accountant."""

import functools
import math
import warnings
from typing import Literal, Self

from scipy.optimize import brentq

from crossmix_client.state.json_store import JsonStore
from crossmix_common.core.schema import FrozenModel

NOISE_MULTIPLIER_RANGE = (0.1, 1e5)
CALIBRATION_TOLERANCE = 0.005
RENYI_ORDERS = [1 + tenths / 10 for tenths in range(1, 20)] + [*range(3, 33), 48, 64, 128, 256, 512]

Steps = tuple[float, float, int]
"""The noise multiplier, each patient's probability of being drawn, and the number of steps."""


class NoiseLevel(FrozenModel):
    """Multipliers are standard deviations in the sum, relative to one of this site's clipped gradients."""

    own_multiplier: float
    peer_multiplier: float
    """Each of the `peer_count` other sites adds at least this."""

    peer_count: int
    sampling_rate: float

    def compute_multiplier(self, colluding_peers: int) -> float:
        """Return the noise that remains when `colluding_peers` subtract theirs."""
        honest_peers = max(0, self.peer_count - colluding_peers)
        return math.sqrt(self.own_multiplier**2 + honest_peers * self.peer_multiplier**2)


class StepSeries(FrozenModel):
    run: str
    level: NoiseLevel
    step_count: int


class DpSgdLedger(JsonStore):
    FILE = "dp-sgd.json"

    version: Literal[1] = 1
    history: tuple[Steps, ...] = ()
    """Steps under releases whose sites did not share the noise."""

    series: tuple[StepSeries, ...] = ()

    def add_steps(self, run: str, level: NoiseLevel, step_count: int) -> Self:
        """Return a copy with these steps too."""
        same = [item for item in self.series if (item.run, item.level) == (run, level)]
        total = StepSeries(
            run=run, level=level, step_count=step_count + sum(item.step_count for item in same)
        )
        return self.model_copy(
            update={"series": (*(item for item in self.series if item not in same), total)}
        )

    def compute_epsilon(self, delta: float, colluding_peers: int, run: str | None = None) -> float:
        """Return ε against the coordinator together with `colluding_peers` sites, for `run` or all runs."""
        steps = [
            (item.level.compute_multiplier(colluding_peers), item.level.sampling_rate, item.step_count)
            for item in self.series
            if run in (None, item.run)
        ]
        return compute_training_epsilon((*(() if run else self.history), *steps), delta)


@functools.lru_cache(maxsize=64)
def compute_training_epsilon(history: tuple[Steps, ...], delta: float) -> float:
    from opacus.accountants import RDPAccountant  # slow to import

    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings(action="ignore"):  # an order at the end of the range still gives a bound
        return max(0.0, float(accountant.get_epsilon(delta, alphas=RENYI_ORDERS)))


@functools.lru_cache(maxsize=256)
def calibrate_noise_multiplier(epsilon: float, delta: float, sampling_rate: float, step_count: int) -> float:
    """Return the smallest multiplier with which `step_count` steps cost at most `epsilon`."""

    def compute_excess(log_multiplier: float) -> float:
        steps = (math.exp(log_multiplier), sampling_rate, step_count)
        return compute_training_epsilon((steps,), delta) - epsilon

    low, high = map(math.log, NOISE_MULTIPLIER_RANGE)
    if compute_excess(low) <= 0:
        return math.exp(low)
    return math.exp(brentq(compute_excess, low, high, xtol=CALIBRATION_TOLERANCE) + CALIBRATION_TOLERANCE)
