"""How a site computes its gradient in a round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from crossmix_client.training.local_sgd import LocalUpdate
from crossmix_client.training.sampler import Sampler
from crossmix_common.models.inputs import TrainingBatch
from crossmix_common.protocol.messages.rounds import DpGuarantee


@dataclass(frozen=True)
class RoundGradient:
    gradient: Tensor
    """Flat, and the mean over the site's examples."""
    volume_count: int
    loss: float = 0
    patients: frozenset[str] = frozenset()
    """The patients that `loss` averages over. Empty when the loss must not be reported."""
    dp_guarantee: DpGuarantee | None = None


class GradientSource(Protocol):
    def compute_gradient(self, weights: Tensor, round: int) -> RoundGradient: ...


@dataclass(frozen=True)
class MinibatchGradients:
    """Gradients of the sampler's batches, without noise."""

    sampler: Sampler
    compute_update: Callable[[Tensor, Sequence[TrainingBatch], float], LocalUpdate]
    """`LocalSgd.compute_update`, or its data-parallel form."""
    local_learning_rate: float

    def compute_gradient(self, weights: Tensor, round: int) -> RoundGradient:
        batches = self.sampler.get_batches(round)
        update = self.compute_update(weights, batches.steps, self.local_learning_rate)
        self.sampler.prefetch_batches(round + 1)
        volume_count = sum(len(step.inputs) for step in batches.steps)
        return RoundGradient(update.gradient, volume_count, update.loss, frozenset(batches.patients))
