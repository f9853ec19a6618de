"""Training on several GPUs of one machine, through torch's DistributedDataParallel."""

import logging
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor, distributed

from crossmix_client.training.local_sgd import LocalSgd, LocalUpdate
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.inputs import TrainingBatch
from crossmix_common.optim.stages import build_stages

log = logging.getLogger(__name__)

TIMEOUT = timedelta(minutes=10)
"""For the slowest process in a step, which at first includes compiling."""


@dataclass(frozen=True)
class RoundSpec:
    """What the worker processes need for a round, apart from the tensors that torch.distributed sends."""

    study: StudyConfig
    classes: Classes
    shards: tuple[torch.Size, ...]
    """The shape of each process's inputs, in each step."""

    learning_rate: float


class DataParallelGroup(ExitStack):
    """This process and a worker for each further device, started lazily. A process can have only one."""

    def __init__(self, device: Device, size: int | None = None) -> None:
        """`size` is the number of processes: by default, one for each GPU. On a CPU it is unlimited."""
        super().__init__()
        gpu_count = torch.cuda.device_count() if device.is_cuda else 1
        self.size, self._device = size or gpu_count, device
        if device.is_cuda and self.size > gpu_count:
            raise CrossmixError(f"--devices={self.size} exceeds the {gpu_count} visible GPUs. Lower it.")
        self._pipes: list[Connection] = []
        self._worker: Worker | None = None

    def compute_update(
        self,
        single_device: LocalSgd,
        study: StudyConfig,
        classes: Classes,
        weights: Tensor,
        steps: Sequence[TrainingBatch],
        learning_rate: float,
    ) -> LocalUpdate:
        """Like `single_device.compute_update`, which is used from then on if a worker fails."""
        if self.size > 1:
            padded = [_pad_to_shards(batch, self.size) for batch in steps]
            shards = tuple(batch.inputs.chunk(self.size)[0].shape for batch in padded)
            spec = RoundSpec(study, classes, shards, learning_rate)
            try:
                worker = self._worker or self._start_workers()
                for pipe in self._pipes:
                    pipe.send(spec)
                return worker.compute_update(spec, weights, padded)
            except (OSError, RuntimeError):
                log.warning("Training goes on with one device until the site restarts.", exc_info=True)
                self.size, self._worker = 1, None
                self.close()
        return single_device.compute_update(weights, steps, learning_rate)

    def _start_workers(self) -> "Worker":
        # Listen only on loopback.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        store = Path(self.enter_context(tempfile.TemporaryDirectory()), "store")
        context = multiprocessing.get_context("spawn")
        self.callback(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        for rank in range(1, self.size):
            parent_pipe, child_pipe = context.Pipe()
            process = context.Process(
                target=_run_worker, args=(rank, self.size, store, self._device, child_pipe), daemon=True
            )
            process.start()
            child_pipe.close()
            self.callback(process.kill)
            self._pipes.append(parent_pipe)
        self._worker = Worker(0, self.size, store, self._device)
        log.info("Training on %d devices.", self.size)
        return self._worker


class Worker:
    """One rank of the process group. Rank 0 supplies the weights and the batches."""

    def __init__(self, rank: int, size: int, store: Path, device: Device) -> None:
        if device.is_cuda:
            torch.cuda.set_device(rank)
        backend = "nccl" if device.is_cuda else "gloo"
        distributed.init_process_group(backend, store.as_uri(), TIMEOUT, size, rank)
        self._size, self._device = size, device
        self._local_sgd_by_study: dict[tuple[StudyConfig, Classes], LocalSgd] = {}

    def compute_update(
        self, spec: RoundSpec, weights: Tensor | None = None, steps: Sequence[TrainingBatch] = ()
    ) -> LocalUpdate:
        if (key := (spec.study, spec.classes)) not in self._local_sgd_by_study:
            stage = build_stages(*key)[-1]
            self._local_sgd_by_study = {key: LocalSgd(stage.build(), self._device, stage.loss, parallel=True)}
        local_sgd = self._local_sgd_by_study[key]
        start = torch.empty_like(local_sgd.weights) if weights is None else weights.to(local_sgd.weights)
        distributed.broadcast(start, 0)
        update = local_sgd.compute_update(start, list(self._iter_shards(spec, steps)), spec.learning_rate)
        distributed.all_reduce(loss := start.new_tensor(update.loss / self._size))
        return LocalUpdate(update.gradient, loss.item())

    def _iter_shards(self, spec: RoundSpec, steps: Sequence[TrainingBatch]) -> Iterable[TrainingBatch]:
        for index, shape in enumerate(spec.shards):
            yield TrainingBatch(
                self._scatter_tensor(shape, steps[index].inputs if steps else None),
                self._scatter_tensor(
                    (shape[0], len(spec.classes.trained)), steps[index].target if steps else None
                ),
            )

    def _scatter_tensor(self, shape: Sequence[int], full_tensor: Tensor | None) -> Tensor:
        part = torch.empty(tuple(shape), device=self._device.torch_device)
        distributed.scatter(
            part, None if full_tensor is None else list(full_tensor.contiguous().chunk(self._size)), 0
        )
        return part


def _pad_to_shards(batch: TrainingBatch, process_count: int) -> TrainingBatch:
    """Pad to equal shards with zero-weight rows, so that the mean over the shards is the batch's mean."""
    count = len(batch.inputs)
    rows = torch.arange(count + -count % process_count, device=batch.inputs.device)
    weight = (rows < count) * (len(rows) / count)
    return TrainingBatch(batch.inputs[rows % count], batch.target[rows % count] * weight[:, None])


def _run_worker(rank: int, size: int, store: Path, device: Device, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the site kills this process, or closes the pipe
    torch.backends.cudnn.benchmark = True
    worker = Worker(rank, size, store, device)
    with suppress(EOFError):
        while True:
            worker.compute_update(pipe.recv())
