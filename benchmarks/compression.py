"""The AUC that default compression costs a ResNet-18, at three synthetic one-class sites. Needs a GPU.

    python benchmarks/compression.py [--rounds 400] [--seeds 3] [--processes 12]

Each seed trains with and without compression, under the `paper` preset's Adam and under the Muon that the
`gpu` preset gives a ResNet. The grid is reduced, and the schedule is a short cosine. Compressed runs are
unmodified simulations. Dense runs sum the same sites' gradients on the device, since their messages would
take hours. One JSON line is printed for each run as it ends.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from gpu import POSITIVE, TEST_SETS, score_run

from crossmix_client.data.dataset import open_dataset
from crossmix_client.runtime import session
from crossmix_client.training.trainer import Trainer
from crossmix_common.config.presets import RESNET18
from crossmix_common.config.study import StudyConfig
from crossmix_common.config.training import TrainingConfig
from crossmix_common.core.device import Device
from crossmix_common.optim.optimizer import Optimizer
from crossmix_lab.simulation.runner import simulate
from crossmix_lab.synthetic import cohort
from crossmix_server.aggregation import round_loop
from crossmix_server.state.checkpoints import State

SHAPE = (32, 64, 96)
PRESETS = ("gpu", "paper")
WARM_UP_ROUNDS = 20


class DeviceAggregator:
    """`DenseAggregator` without messages."""

    sites_keep_state = False

    def __init__(self, trainers: list[Trainer], training: TrainingConfig, shapes: Any, state: State) -> None:
        self._trainers = trainers
        self._optimizer = Optimizer(
            training, shapes, state["weights"].to(Device.select_device().torch_device)
        )

    def run_round(self, *, is_new_setup: bool) -> float:
        optimizer, gradient, loss = self._optimizer, torch.zeros_like(self._optimizer.weights), 0.0
        for trainer in self._trainers:
            result = trainer.gradients.compute_gradient(optimizer.weights, optimizer.round)
            gradient.add_(result.gradient, alpha=trainer.site_weight)
            loss += trainer.site_weight * result.loss
        optimizer.step(gradient)
        return loss

    def get_state(self) -> State:
        return {"weights": self._optimizer.weights.cpu()}


def build_study(preset: str, is_compressed: bool, seed: int, rounds: int) -> StudyConfig:
    training = {"rounds": rounds, "schedule": "cosine", "warmup_rounds": WARM_UP_ROUNDS}
    return StudyConfig.from_preset(
        preset=preset,
        positive=POSITIVE,
        seed=seed,
        holdout=0,
        network=RESNET18,
        preparation={"shape": SHAPE},
        training=training | ({} if is_compressed else {"compression_rank": 0}),
    )


def write_three_sites(directory: Path, study: StudyConfig) -> None:
    """Write the reference cohort with one site for each class, and prepare its scans once for all runs."""
    cohort.write_cohort(directory / "cohort", cohort.SITES, seed=1)
    for name, site in cohort.SITES.items():
        shutil.copytree(
            directory / "cohort/sites" / name, directory / "sites" / site.label, dirs_exist_ok=True
        )
    for data in (*(directory / "sites").iterdir(), *(directory / "cohort" / name for name in TEST_SETS)):
        cache_name = "tests" if data.name in TEST_SETS else data.name
        open_dataset(data, directory / "caches" / cache_name, study.preparation)


def train_and_score(directory: Path, study: StudyConfig) -> dict[str, object]:
    trainers, create_trainer, started_at = [], Trainer.__init__, time.perf_counter()

    def record_trainer(trainer: Trainer, *arguments: Any, **options: Any) -> None:
        create_trainer(trainer, *arguments, **options)
        trainers.append(trainer)

    def open_prepared_dataset(data: Path, cache: Path, *arguments: Any, **options: Any) -> Any:
        shutil.copytree(directory / "caches" / data.name, cache, dirs_exist_ok=True)
        return open_dataset(data, cache, *arguments, **options)

    def build_device_aggregator(summation: Any, training: Any, shapes: Any, state: State, round: int) -> Any:
        return DeviceAggregator(trainers, training, shapes, state)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.object(session, "open_dataset", open_prepared_dataset))
        if study.training.compression_rank == 0:
            stack.enter_context(mock.patch.object(Trainer, "__init__", record_trainer))
            stack.enter_context(mock.patch.object(round_loop, "build_aggregator", build_device_aggregator))
        simulate(directory / "sites", scratch / "run", study)
        test_cache = shutil.copytree(directory / "caches/tests", scratch / "cache")
        return {
            "optimiser": study.training.optimiser,
            "is_compressed": study.training.compression_rank != 0,
            "seed": study.seed,
            **score_run(scratch / "run", directory / "cohort", test_cache),
            "wall_s": round(time.perf_counter() - started_at),
        }


def measure_compression(rounds: int, seeds: int, processes: int) -> dict[str, float]:
    """Return the mean AUC that compression costs, by optimizer and test set."""
    cases = itertools.product(range(seeds), PRESETS, (True, False))
    studies, results = (
        [build_study(preset, is_compressed, seed, rounds) for seed, preset, is_compressed in cases],
        [],
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_three_sites(Path(scratch), studies[0])
        os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")  # compiling would outlast a run
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as executor:
            for future in as_completed(
                executor.submit(train_and_score, Path(scratch), study) for study in studies
            ):
                results.append(future.result())
                print(json.dumps(results[-1]), flush=True)
    return {
        f"{optimiser}_{name}_auc_cost": float(
            np.sum(
                [
                    (-1 if run["is_compressed"] else 1) * run[f"{name}_auc"]
                    for run in results
                    if run["optimiser"] == optimiser
                ]
            )
            / seeds
        )
        for optimiser in sorted({run["optimiser"] for run in results})
        for name in TEST_SETS
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=12)
    print(json.dumps(measure_compression(**vars(parser.parse_args())), indent=2))
