"""The batches that a site trains on in each round."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform
from crossmix_common.config.training import TrainingConfig
from crossmix_common.core.arrays import Floats
from crossmix_common.models.inputs import TrainingBatch


@dataclass(frozen=True)
class RoundBatches:
    steps: list[TrainingBatch]
    """One for each local step."""
    patients: set[str]


class Sampler:
    """Draws a round's batches reproducibly, so that a resumed run repeats them.

    Args:
        scan_count: The number of scans that this site draws in each step.
        create_rng: From a round number to that round's random generator.
    """

    def __init__(
        self,
        cohort: TrainingCohort,
        transform: BatchTransform,
        training: TrainingConfig,
        scan_count: int,
        create_rng: Callable[[int], np.random.Generator],
    ) -> None:
        self._cohort, self._transform, self._training = cohort, transform, training
        self._create_rng = create_rng
        self._scan_count = scan_count
        self._patient_scans = list(cohort.patients.values())
        by_scan = dict(zip(cohort.scans, cohort.probabilities, strict=True))
        self._scan_probabilities = [np.array([by_scan[i] for i in scans]) for scans in self._patient_scans]
        self._expected_draws = compute_expected_draws(
            np.array([probabilities.sum() for probabilities in self._scan_probabilities]), scan_count
        )
        self._executor = ThreadPoolExecutor(1)
        self._prefetched: dict[int, Future[RoundBatches]] = {}

    def get_batches(self, round: int) -> RoundBatches:
        prefetched, self._prefetched = self._prefetched.get(round), {}
        return prefetched.result() if prefetched else self._sample_batches(round)

    def prefetch_batches(self, round: int) -> None:
        """Load and transform in the background, while the coordinator aggregates."""
        if round < self._training.rounds:
            self._prefetched = {round: self._executor.submit(self._sample_batches, round)}

    def _sample_batches(self, round: int) -> RoundBatches:
        cohort, rng = self._cohort, self._create_rng(round)
        if self._training.sampling_version == 1:
            drawn = rng.choice(
                cohort.scans, (self._training.local_steps, self._scan_count), p=cohort.probabilities
            )
        else:
            drawn = np.array([self._draw_scans(rng) for _ in range(self._training.local_steps)])
        steps = [
            self._transform.transform_batch(cohort.load_batch(indices), rng).apply_jitter(rng)
            for indices in drawn.tolist()
        ]
        return RoundBatches(steps, {cohort.dataset.records[index].patient for index in drawn.flat})

    def _draw_scans(self, rng: np.random.Generator) -> list[int]:
        """Return the dataset indices of one step: one scan of each patient drawn."""
        return [
            rng.choice(self._patient_scans[patient], p=(p := self._scan_probabilities[patient]) / p.sum())
            for patient in draw_patients(self._expected_draws, rng)
        ]


def compute_expected_draws(probabilities: Floats, draw_count: int) -> Floats:
    """Return how often each patient is drawn on average, as near to `probabilities` as distinctness allows.

    No patient is drawn twice unless `draw_count` exceeds the number of patients. Then all are drawn.
    """
    patient_count = len(probabilities)
    if draw_count == patient_count:
        return np.ones(patient_count)
    if draw_count > patient_count:
        excess = np.maximum(draw_count * probabilities - 1, 0)
        return np.asarray(1 + excess * (draw_count - patient_count) / excess.sum())
    expected = draw_count * probabilities
    while expected.max() > 1:
        capped = expected >= 1
        expected = np.where(capped, 1, expected * (draw_count - capped.sum()) / expected[~capped].sum())
    return expected


def draw_patients(expected_draws: Floats, rng: np.random.Generator) -> NDArray[np.intp]:
    """Systematic sampling in random order (Madow 1949): each count is its expectation, rounded up or down."""
    order = rng.permutation(len(expected_draws))
    bounds = np.cumsum(expected_draws[order])
    points = rng.random() + np.arange(round(bounds[-1]))
    return order[np.searchsorted(bounds[:-1], points, side="right")]
