"""The optimizer's step from PowerSGD's factors. The coordinator and every site take it identically.

For a large filter, Muon's momentum is kept as the factors of the last `MOMENTUM_ROUNDS` rounds. As in Dion
(Ahn et al. 2025), the update is then orthonormal and of low rank, and no full matrix is orthogonalized.
"""

import torch
from torch import Tensor

from crossmix_common.config.training import TrainingConfig
from crossmix_common.optim.optimizer import (
    MUON_GAIN,
    compute_learning_rate,
    compute_whitening,
    update_tensors,
    uses_muon,
)
from crossmix_common.optim.powersgd import PowerSgd

MOMENTUM_ROUNDS = 10
"""At the default momentum of 0.8, these rounds hold 91% of the weight of the Nesterov direction."""
MIN_ROWS_PER_FACTOR = 2
"""A filter with fewer rows for each retained factor keeps a dense momentum, which is then as cheap."""


class FactorOptimizer:
    """`Optimizer` for compressed gradients. It starts with zero weights and no history.

    `state` is one flat tensor, which is all that a site needs to take over after round `round`. `weights`,
    `q_factor` (the last round's Q) and `moments` are views of it.
    """

    def __init__(
        self, training: TrainingConfig, powersgd: PowerSgd, device: torch.device | None = None
    ) -> None:
        self._training, self._powersgd, self.round = training, powersgd, 0
        shapes, factor_count = powersgd.shapes, MOMENTUM_ROUNDS * powersgd.rank
        self._is_factored = [
            training.compression_version >= 2
            and uses_muon(training, shape)
            and q_size > 0
            and shape[0] >= MIN_ROWS_PER_FACTOR * factor_count
            for shape, q_size in zip(shapes, powersgd.q_sizes, strict=True)
        ]
        factored = [
            shape for shape, is_factored in zip(shapes, self._is_factored, strict=True) if is_factored
        ]
        self._dense_shapes = [
            shape for shape, is_factored in zip(shapes, self._is_factored, strict=True) if not is_factored
        ]
        dense_sizes = [shape.numel() for shape in self._dense_shapes]
        history_sizes = [factor_count * side for shape in factored for side in (shape[0], shape[1:].numel())]
        moment_sizes = [2 * sum(dense_sizes), *history_sizes]
        sizes = [sum(powersgd.sizes), powersgd.q_size, sum(moment_sizes)]
        self.state = torch.zeros(sum(sizes), device=device)
        self.weights, self.q_factor, self.moments = self.state.split(sizes)
        dense_moments, *histories = self.moments.split(moment_sizes)
        self._dense_moments = dense_moments.view(2, -1)
        self._histories = [history.view(MOMENTUM_ROUNDS, powersgd.rank, -1) for history in histories]
        self._dense_gradients = torch.empty(sum(dense_sizes), device=device).split(dense_sizes)

    def step(self, p_factor: Tensor, q_factor: Tensor) -> None:
        """Take a step on the gradient P Qᵀ."""
        self.q_factor.copy_(q_factor)
        histories, gradients, dense_weights = iter(self._histories), iter(self._dense_gradients), []
        coefficients = self._compute_momentum_coefficients()
        step_size = MUON_GAIN * compute_learning_rate(self.round, self._training)
        views = self._powersgd.iter_views(self.weights, p_factor, q_factor)
        for is_factored, (weight, p, q) in zip(self._is_factored, views, strict=True):
            if is_factored and q is not None:
                p_history, q_history = next(histories), next(histories)
                p_history[self.round % MOMENTUM_ROUNDS], q_history[self.round % MOMENTUM_ROUNDS] = p, q
                left, right = (p_history * coefficients).flatten(0, 1), q_history.flatten(0, 1)
                weight.addmm_(orthogonalize_factors(left, right), right, alpha=-step_size)
                continue
            dense_weights.append(weight.flatten())
            if q is None:
                next(gradients).copy_(p)
            else:
                torch.mm(p.T, q, out=next(gradients).view_as(weight))
        update_tensors(
            self._training,
            self.round,
            self._dense_shapes,
            dense_weights,
            self._dense_gradients,
            self._dense_moments,
        )
        self.round += 1

    def _compute_momentum_coefficients(self) -> Tensor:
        """Return the weight of each slot of the circular history in the Nesterov direction."""
        beta = self._training.betas[0]
        ages = [(self.round - slot) % MOMENTUM_ROUNDS for slot in range(MOMENTUM_ROUNDS)]
        return self.state.new_tensor([beta ** (age + 1) + (age == 0) for age in ages]).view(-1, 1, 1)


def orthogonalize_factors(left: Tensor, right: Tensor) -> Tensor:
    """Return the [row, factor] matrix L for which `L @ right` is Muon's step for M = `left.T @ right`.

    Muon's step is f(M Mᵀ) M for a polynomial f, and that equals leftᵀ f(right rightᵀ left leftᵀ) right.

    Args:
        left: [factor, row]
        right: [factor, column]
    """
    precise = left.double()  # the product of the two Gram matrices is not symmetric, and amplifies rounding
    return (precise.T @ compute_whitening((right @ right.T).double() @ (precise @ precise.T))).float()
