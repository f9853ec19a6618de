"""Estimating the memory that a study needs at a site, without allocating it."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from crossmix_client.privacy.policy import RequestRejectedError
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.models.registry import build_classifier
from crossmix_common.protocol.messages.setup import RejectionCode

RUNTIME_BYTES = 600_000_000
"""The interpreter, torch and the other libraries."""

BYTES_PER_WEIGHT = 40
"""Ten float32 copies: weights, gradients, optimizer state, and the request and the masked reply."""

TRANSFORM_BYTES_PER_VOXEL = 48
"""The buffers of rendering one volume, its spectrum included, and of the prefetched batch."""

MAX_PROBED_WEIGHTS = 200_000_000
"""A larger network is not built, and its activations are left out of the estimate."""

PROBE_AXIS_LENGTH = 32
INPUT_CHANNELS = 2
CGROUP_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class MemoryEstimate:
    weight_count: int
    volume_bytes: int
    """For the forward and backward pass of one volume."""

    @classmethod
    def from_study(cls, study: StudyConfig) -> Self:
        """Count the weights without allocating them, and scale up the activations of a small volume."""
        with torch.device("meta"):
            weight_count = sum(weight.numel() for weight in build_classifier(study.network, 2).parameters())
        voxel_bytes = float(TRANSFORM_BYTES_PER_VOXEL)
        if weight_count <= MAX_PROBED_WEIGHTS:
            probe_shape = [min(length, PROBE_AXIS_LENGTH) for length in study.preparation.shape]
            voxel_bytes += _measure_activation_bytes(study, probe_shape) / math.prod(probe_shape)
        return cls(weight_count, round(voxel_bytes * math.prod(study.preparation.shape)))

    def compute_bytes(self, volume_count: int, device: Device) -> int:
        """Return the memory of a step on `volume_count` volumes. A GPU splits a batch that does not fit."""
        volumes_at_once = 1 if device.is_cuda else volume_count
        return RUNTIME_BYTES + BYTES_PER_WEIGHT * self.weight_count + volumes_at_once * self.volume_bytes

    def require_memory(self, volume_count: int, device: Device) -> None:
        """Reject the study if a step on `volume_count` volumes cannot fit on `device`."""
        required_bytes, limit_bytes = self.compute_bytes(volume_count, device), get_memory_bytes(device)
        if required_bytes > limit_bytes:
            raise RequestRejectedError(
                RejectionCode.TOO_LARGE,
                f"The study needs about {required_bytes / 1e9:,.1f} GB of memory for {self.weight_count:,} "
                f"weights and a batch of {volume_count:,}, and this site has {limit_bytes / 1e9:,.1f} GB. "
                "Lower preparation.shape, training.batch_size or the network's size, or add memory.",
            )


def _measure_activation_bytes(study: StudyConfig, shape: list[int]) -> int:
    """Return the size of what the classifier keeps for the backward pass of one volume of `shape`."""
    network = build_classifier(study.network, 2)

    def measure_batch(volume_count: int) -> int:
        sizes: dict[int, int] = {}

        def record_size(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_size, lambda saved: saved):
            network(torch.ones(volume_count, INPUT_CHANNELS, *shape))
        return sum(sizes.values())

    return measure_batch(2) - measure_batch(1)  # the difference excludes tensors made from weights


def get_memory_bytes(device: Device) -> int:
    """Return the GPU's memory, or the machine's within the container's limit."""
    if device.is_cuda:
        return int(torch.cuda.get_device_properties(device.torch_device).total_memory)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # no such cgroup version, or the value is "max"
            limits.append(int(path.read_text()))
    return min(limits)
