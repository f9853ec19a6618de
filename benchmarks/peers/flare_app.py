"""Federated averaging of one flat array in NVIDIA FLARE, two ways, with sites that compute nothing."""

import json
import time
from pathlib import Path

import numpy as np
import psutil
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.collab import collab


def create_weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(count, np.float32)


def sample_usage() -> dict[str, float]:
    """The server is this job's process and its parent, through which the sites' messages pass."""
    parent = psutil.Process().parent().cpu_times()
    return {"wall_s": time.time(), "coordinator_cpu_s": time.process_time() + parent.user + parent.system}


class TimedFedAvg(FedAvg):
    """The stock workflow, except that it records its usage where it would save the model."""

    def __init__(self, job: dict) -> None:
        super().__init__(
            num_clients=job["site_count"],
            num_rounds=job["round_count"],
            task_check_period=job["poll_s"],
            memory_gc_rounds=0,
        )
        self.job, self.samples = job, []

    def load_model(self) -> FLModel:
        return FLModel(ParamsType.FULL, {"weights": create_weights(self.job["weight_count"])})

    def save_model(self, model: FLModel) -> None:
        self.samples.append(sample_usage())
        if len(self.samples) == self.job["round_count"]:
            Path(self.job["output_path"]).write_text(json.dumps(self.samples))


class Trainer(Executor):
    """An Executor, because the Client API adds polls of half a second that cannot be set."""

    def execute(self, task_name: str, shareable: object, fl_ctx: object, abort_signal: object) -> object:
        update = {"weights": from_shareable(shareable).data["weights"] + np.float32(1)}
        return DXO(DataKind.WEIGHTS, update, {"NUM_STEPS_CURRENT_ROUND": 1}).to_shareable()


class CollabServer:
    """The Collab API calls sites directly, with no polling."""

    def __init__(self, job: dict) -> None:
        self.job = job

    @collab.main
    def run(self) -> None:
        weights, samples = create_weights(self.job["weight_count"]), []
        for _ in range(self.job["round_count"]):
            message = weights.astype(self.job.get("dtype", "float32"), copy=False)
            updates = [update for _, update in collab.clients.train(message)]
            assert len(updates) == self.job["site_count"]
            weights = updates[0].astype(np.float32)
            for update in updates[1:]:
                weights += update
            weights /= len(updates)
            samples.append(sample_usage())
        Path(self.job["output_path"]).write_text(json.dumps(samples))


class CollabSite:
    @collab.publish
    def train(self, weights: np.ndarray) -> np.ndarray:
        return weights  # converting float16 at the site would count as computing
