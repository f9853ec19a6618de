"""The optimizer's step on the sites' mean gradient."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from crossmix_common.config.training import TrainingConfig

MUON_GAIN = 7
"""Muon's step has this spectral norm, in units of the learning rate."""
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MIN_SQUARED_NORM = 1e-24
ADAM_EPSILON = 1e-8
STEP_DECAY, STEP_INTERVAL_FRACTION = 0.1, 0.15


def compute_learning_rate(round: int, training: TrainingConfig) -> float:
    """Return the learning rate of the zero-based `round`, after warm-up and decay."""
    progress = round / training.rounds
    if training.schedule == "cosine":
        decay = (1 + math.cos(math.pi * progress)) / 2
    else:
        decay = STEP_DECAY ** (progress // STEP_INTERVAL_FRACTION)
    return training.learning_rate * decay * min(1, (round + 1) / max(training.warmup_rounds, 1))


def compute_whitening(gram: Tensor) -> Tensor:
    """Return the matrix C that brings the singular values of C M near 1, given `gram` = M Mᵀ.

    These are Muon's Newton–Schulz steps. torch.optim.Muon takes them in bfloat16, where devices disagree.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    scale = gram.trace().clamp_min(MIN_SQUARED_NORM)
    gram, product = gram / scale, identity / scale.sqrt()
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = gram.addmm(gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        gram, product = factor @ gram @ factor, factor @ product
    return product


def uses_muon(training: TrainingConfig, shape: Sequence[int]) -> bool:
    """Muon updates the convolutions' filters, and Adam every other tensor."""
    return training.optimiser == "muon" and len(shape) > 2


def update_tensors(
    training: TrainingConfig,
    round: int,
    shapes: Sequence[Sequence[int]],
    weights: Iterable[Tensor],
    gradients: Iterable[Tensor],
    moments: Tensor,
) -> None:
    """Take the step of the zero-based `round` in place.

    Args:
        weights: One flat tensor for each of `shapes`. Likewise `gradients`.
        moments: [2, weight], the running mean of the gradient and of its square.
    """
    (beta1, beta2), learning_rate = training.betas, compute_learning_rate(round, training)
    sizes, adam_arguments = [math.prod(shape) for shape in shapes], []
    for shape, weight, gradient, mean, square in zip(
        shapes, weights, gradients, moments[0].split(sizes), moments[1].split(sizes), strict=True
    ):
        if uses_muon(training, shape):
            direction = gradient.lerp(mean.lerp_(gradient, 1 - beta1), beta1).view(shape[0], -1)
            step = compute_whitening(direction @ direction.T) @ direction
            weight.sub_(step.flatten(), alpha=MUON_GAIN * learning_rate)
        else:
            if training.weight_decay and len(shape) > 1:
                gradient = gradient.add(weight, alpha=training.weight_decay)
            adam_arguments.append((weight, gradient, mean, square, weight.new_full((), round)))
    adam_weights, adam_gradients, means, squares, steps = map(list, zip(*adam_arguments, strict=True))
    adam(
        adam_weights,
        adam_gradients,
        means,
        squares,
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=learning_rate,
        weight_decay=0,
        eps=ADAM_EPSILON,
        maximize=False,
    )


class Optimizer:
    """Adam, or Muon (Jordan et al. 2024) for the convolutions' filters and Adam for the other tensors.

    Args:
        weights: Flat, in the order of `shapes`. They are updated in place.
        moments: [2, weight], from a checkpoint.
        round: The number of steps already taken.
    """

    def __init__(
        self,
        training: TrainingConfig,
        shapes: Sequence[Sequence[int]],
        weights: Tensor,
        moments: Tensor | None = None,
        round: int = 0,
    ) -> None:
        self._training, self._shapes = training, shapes
        self.weights, self.round = weights, round
        self.moments = weights.new_zeros(2, len(weights)) if moments is None else moments

    def step(self, gradient: Tensor) -> None:
        sizes = [math.prod(shape) for shape in self._shapes]
        weights, gradients = self.weights.split(sizes), gradient.split(sizes)
        update_tensors(self._training, self.round, self._shapes, weights, gradients, self.moments)
        self.round += 1
