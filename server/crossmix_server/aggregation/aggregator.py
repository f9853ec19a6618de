"""The exchanges and the optimizer's step of one round, dense or compressed."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from crossmix_common.config.training import TrainingConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.optim.factor_optimizer import FactorOptimizer
from crossmix_common.optim.optimizer import Optimizer
from crossmix_common.optim.powersgd import PowerSgd, select_rank
from crossmix_common.protocol.messages import MAX_WEIGHT_COUNT, Array
from crossmix_common.protocol.messages.rounds import (
    STATE_CHUNK_VALUES,
    ProjectRequest,
    StateChunk,
    TrainRequest,
)
from crossmix_server.aggregation.summation import SecureSummation
from crossmix_server.state.checkpoints import State


class Aggregator(Protocol):
    sites_keep_state: bool
    """Whether sites hold state between rounds that checkpoints lack."""

    def run_round(self, *, is_new_setup: bool) -> float:
        """Sum the sites' gradients, take the optimizer's step, and return the mean loss before it.

        Args:
            is_new_setup: Whether the sites have been set up again since the last round.
        """

    def get_state(self) -> State:
        """Return the tensors of a checkpoint, without copying them."""


class DenseAggregator:
    """Full weights down and full gradients up, in one exchange."""

    sites_keep_state = False

    def __init__(self, summation: SecureSummation, optimizer: Optimizer) -> None:
        self._summation, self._optimizer = summation, optimizer

    def run_round(self, *, is_new_setup: bool) -> float:
        optimizer = self._optimizer
        request = partial(TrainRequest, round=optimizer.round, weights=Array.from_values(optimizer.weights))
        total = self._summation.sum_updates(request, len(optimizer.weights) + 1)
        optimizer.step(total[:-1])
        return float(total[-1])

    def get_state(self) -> State:
        return {"weights": self._optimizer.weights, "moments": self._optimizer.moments}


class PowerSgdAggregator:
    """Low-rank factors in two exchanges. Sites apply the optimizer's steps themselves.

    Every copy of the weights is a function of the same summed factors, so rounding differences between
    devices are not amplified, and the state is sent only after a setup.
    The next round needs only the factors, so the coordinator takes its own step in the background.

    Args:
        is_quantized: Whether Q, the larger factor, is sent as 16-bit words.
    """

    sites_keep_state = True

    def __init__(
        self,
        summation: SecureSummation,
        powersgd: PowerSgd,
        optimizer: FactorOptimizer,
        *,
        is_quantized: bool,
    ) -> None:
        self._summation, self._powersgd, self._optimizer = summation, powersgd, optimizer
        self._is_quantized = is_quantized
        self._round = optimizer.round
        self._q_fields: dict[str, Any] = {}
        self._executor = ThreadPoolExecutor(1)
        self._pending_step: Future[None] | None = None

    def run_round(self, *, is_new_setup: bool) -> float:
        powersgd, optimizer, summation = self._powersgd, self._optimizer, self._summation
        if is_new_setup:
            self._wait_for_step()
            self._send_state(optimizer.state if self._round else optimizer.weights)
            self._q_fields = {}
        request = partial(TrainRequest, round=self._round, **self._q_fields)

        sizes = [powersgd.p_size, len(powersgd.shapes) if self._is_quantized else 0, 1]
        p_sum, q_bounds, loss = summation.sum_updates(request, sum(sizes)).split(sizes)
        p_factor = powersgd.orthonormalize_p_factor(p_sum)
        projection = partial(ProjectRequest, p_factor=Array.from_values(p_factor))
        if self._is_quantized:
            words = summation.sum_words(
                partial(projection, q_bounds=Array.from_values(q_bounds)), powersgd.q_size
            )
            q_factor = torch.from_numpy(words) * powersgd.expand_q_steps(q_bounds)
            self._q_fields = {"q_words": words.tobytes()}
        else:
            q_factor = summation.sum_updates(projection, powersgd.q_size)
            self._q_fields = {"q_factor": Array.from_values(q_factor)}
        self._wait_for_step()
        self._pending_step = self._executor.submit(optimizer.step, p_factor, q_factor)
        self._round += 1
        return float(loss)

    def get_state(self) -> State:
        self._wait_for_step()
        optimizer = self._optimizer
        return {"weights": optimizer.weights, "basis": optimizer.q_factor, "moments": optimizer.moments}

    def _wait_for_step(self) -> None:
        if self._pending_step:
            self._pending_step.result()

    def _send_state(self, state: Tensor) -> None:
        for offset in range(0, len(state), STATE_CHUNK_VALUES):
            values = Array.from_values(state[offset : offset + STATE_CHUNK_VALUES])
            self._summation.broadcast_request(StateChunk(offset=offset, values=values))


def build_aggregator(
    summation: SecureSummation,
    training: TrainingConfig,
    shapes: Sequence[torch.Size],
    state: State,
    round: int,
) -> Aggregator:
    """Return the aggregator that continues from `state`, after `round` rounds.

    Args:
        state: As `Aggregator.get_state` returned it. A new run has only `weights`.
    """
    if (weight_count := len(state["weights"])) > MAX_WEIGHT_COUNT:
        raise CrossmixError(
            f"The network has {weight_count:,} weights, and at most {MAX_WEIGHT_COUNT:,} can be delivered "
            "to the sites. Reduce network.widths or network.blocks."
        )
    if not (rank := select_rank(training, shapes)):
        return DenseAggregator(
            summation, Optimizer(training, shapes, state["weights"], state.get("moments"), round)
        )
    powersgd = PowerSgd(shapes, rank)
    optimizer = FactorOptimizer(training, powersgd)
    optimizer.round = round
    aggregator = PowerSgdAggregator(
        summation, powersgd, optimizer, is_quantized=training.compression_version >= 2
    )
    for name, tensor in aggregator.get_state().items():
        if name in state:
            tensor.copy_(state[name].flatten())
    return aggregator
