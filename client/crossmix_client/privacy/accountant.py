"""The privacy budget for statistics, kept across runs.

Releases use the Gaussian mechanism. Their costs μ² add up exactly (Gaussian differential privacy, Dong et al.
2022), and the total is charged to every patient. Neighbouring data sets differ in one patient's scans.
"""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from crossmix_client.privacy.policy import Policy
from crossmix_client.state.json_store import JsonStore
from crossmix_client.state.secret import Secret
from crossmix_common.core.arrays import Floats
from crossmix_common.core.schema import FrozenModel

MIN_BUDGET_FRACTION = 0.05
"""Of the whole budget. A release that costs less would be mostly noise."""

MIN_COHORT_OVERLAP = 0.5
"""A release is reused while this fraction of its cohort remains, and makes up this fraction of the site."""

MEMBER_KEY_BYTES = 6


def _compute_delta(epsilon: float, mu: float) -> float:
    return float(ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)))


def compute_epsilon(cost: float, delta: float) -> float:
    """Convert a cost μ² to ε at `delta`."""
    if cost == 0 or _compute_delta(0, cost**0.5) <= delta:
        return 0.0
    return float(brentq(lambda epsilon: _compute_delta(epsilon, cost**0.5) - delta, 0, cost + 50 * cost**0.5))


def compute_cost(epsilon: float, delta: float) -> float:
    """Convert `epsilon` at `delta` to a cost μ²."""
    return float(brentq(lambda mu: _compute_delta(epsilon, mu) - delta, 1e-9, 100) ** 2)


class Release(FrozenModel):
    topic: str
    data: str
    patients: int
    cost: float
    values: list[float]
    members: frozenset[str] = frozenset()
    """Keyed hashes of the content of the site's scans at the time, held-out ones included."""


class ReleaseLedger(JsonStore):
    FILE = "privacy.json"

    version: Literal[1] = 1
    releases: tuple[Release, ...] = ()


def read_spent_epsilon(home: Path, policy: Policy) -> float:
    return compute_epsilon(sum(release.cost for release in ReleaseLedger.load(home).releases), policy.delta)


def compute_next_epsilon(home: Path, policy: Policy, release_count: int) -> float:
    """Return an upper bound on the spent ε after `release_count` more releases."""
    total_cost = compute_cost(policy.epsilon, policy.delta)
    spent_cost = sum(release.cost for release in ReleaseLedger.load(home).releases)
    remaining_cost = max(total_cost - spent_cost, 0)
    return compute_epsilon(spent_cost + remaining_cost * (1 - 0.5**release_count), policy.delta)


class PrivacyAccountant:
    """Releases statistics within the policy's budget, and records them in the ledger in `home`.

    Args:
        content_hashes: Of all the scans that the study uses at this site, whatever its holdout.
    """

    def __init__(
        self, home: Path, policy: Policy, secret: Secret, content_hashes: Iterable[str] = ()
    ) -> None:
        self.home, self.policy, self.secret = home, policy, secret
        self._members = frozenset(
            secret.derive_key("member", content)[:MEMBER_KEY_BYTES].hex() for content in content_hashes
        )
        self._releases = ReleaseLedger.load(home).releases
        self.epsilon = read_spent_epsilon(home, policy)

    def release_statistic(
        self, topic: str, data: bytes, patients: int, sensitivity: float, measure: Callable[[], Floats]
    ) -> Release | None:
        """Return `measure()` with noise, for half of the remaining budget, or an earlier release for free.

        An earlier release of `topic` is reused unless the cohort has changed by half since, and in any
        case once the budget is spent. None means that there is neither budget nor an earlier release.

        Args:
            data: A keyed hash of what `measure` reads. It seeds the noise.
            patients: The number of patients that `measure` aggregates.
            sensitivity: The largest change of `measure()` from one patient, in Euclidean norm.
        """
        earlier = [
            release
            for release in reversed(self._releases)
            if release.topic == topic and release.patients >= min(patients, self.policy.min_patients)
        ]
        if same := [release for release in earlier if release.data == data.hex()]:
            return same[0]
        nearest = max(earlier, key=lambda release: self._compute_overlap(release, patients), default=None)
        if nearest and self._compute_overlap(nearest, patients) >= MIN_COHORT_OVERLAP:
            return nearest
        total_cost = compute_cost(self.policy.epsilon, self.policy.delta)
        cost = (total_cost - sum(release.cost for release in self._releases)) / 2
        if cost < MIN_BUDGET_FRACTION * total_cost:
            return nearest
        exact = measure().ravel()
        noise = self.secret.create_rng("noise", topic, data, cost).normal(
            0, sensitivity / cost**0.5, len(exact)
        )
        release = Release(
            topic=topic,
            data=data.hex(),
            patients=patients,
            cost=cost,
            values=list(exact + noise),
            members=self._members,
        )
        self._releases += (release,)
        ReleaseLedger(releases=self._releases).save(self.home)
        self.epsilon = read_spent_epsilon(self.home, self.policy)
        return release

    def _compute_overlap(self, release: Release, patients: int) -> float:
        if not release.members:  # stored before cohorts were recorded, so only its size is known
            return min(release.patients, patients) / max(release.patients, patients)
        return len(release.members & self._members) / max(len(release.members), len(self._members))
