"""The training step. It needs only torch, so that it can be timed and tested alone."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from crossmix_common.core.device import Device
from crossmix_common.models.inputs import TrainingBatch
from crossmix_common.optim.losses import Loss, compute_classification_loss

LARGE_NETWORK_WEIGHTS = 2_000_000
"""Smaller networks gain nothing from bfloat16 on a CPU, and do not repay the time to compile them."""


@dataclass(frozen=True)
class LocalUpdate:
    gradient: Tensor
    """The mean over the local steps, as one flat vector."""

    loss: float


class LocalSgd:
    """Computes gradients of `network`, whose parameters become views of the flat vector `weights`.

    Args:
        parallel: Average each step's gradient over torch's default process group.
    """

    def __init__(
        self,
        network: nn.Module,
        device: Device,
        loss: Loss = compute_classification_loss,
        *,
        parallel: bool = False,
    ) -> None:
        self.network = network.to(device.torch_device)
        self._parameters = list(network.parameters())
        self.shapes = [parameter.shape for parameter in self._parameters]
        self.weights = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(self.weights, self._parameters)
        is_large = len(self.weights) >= LARGE_NETWORK_WEIGHTS
        self.device = device if device.is_cuda or is_large else Device(device.torch_device, bfloat16=False)
        self._loss = torch.compile(loss, dynamic=False) if device.can_compile and is_large else loss
        self._parallel = DistributedDataParallel(network, init_sync=False) if parallel else None
        self._microbatch_count = 1

    def compute_update(
        self, weights: Tensor, steps: Iterable[TrainingBatch], learning_rate: float
    ) -> LocalUpdate:
        """Return the mean gradient of one SGD step on each batch of `steps`, starting from `weights`."""
        self.weights.copy_(weights)
        losses: list[Tensor] = []
        total = gradient = self.weights.new_empty(0)
        for batch in steps:
            if losses:
                self.weights.sub_(gradient, alpha=learning_rate)
            loss, gradients = self._compute_gradients_within_memory(batch)
            gradient = torch.cat([part.reshape(-1) for part in gradients])
            total = total.add_(gradient) if losses else gradient
            losses.append(loss)
        return LocalUpdate(
            total.div_(len(losses)) if len(losses) > 1 else total, torch.stack(losses).mean().item()
        )

    def _compute_gradients_within_memory(self, batch: TrainingBatch) -> tuple[Tensor, list[Tensor]]:
        """Split the batch until it fits the GPU. Without batch statistics, the gradient is the same."""
        while True:
            try:
                return self._compute_gradients(batch)
            except torch.OutOfMemoryError:
                if self._microbatch_count >= len(batch.inputs):
                    raise
                self._microbatch_count *= 2

    def _compute_gradients(self, batch: TrainingBatch) -> tuple[Tensor, list[Tensor]]:
        self.network.zero_grad()
        losses, parallel = [], self._parallel
        microbatches = list(
            map(
                TrainingBatch,
                batch.inputs.chunk(self._microbatch_count),
                batch.target.chunk(self._microbatch_count),
            )
        )
        for microbatch in microbatches:
            with parallel.no_sync() if parallel and microbatch is not microbatches[-1] else nullcontext():
                with self.device.create_autocast():
                    loss = (
                        self._loss(parallel or self.network, microbatch)
                        * len(microbatch.inputs)
                        / len(batch.inputs)
                    )
                loss.backward()
            losses.append(loss.detach())
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        return torch.stack(losses).sum(), gradients
