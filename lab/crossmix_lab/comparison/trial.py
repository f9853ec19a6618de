"""One experiment with one seed: training, scoring the test sets, and storing the result."""

import hashlib
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.data.io.archives import read_file_size
from crossmix_client.data.split import DatasetSplit
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.state.secret import Secret
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.core.schema import FrozenModel
from crossmix_common.models.artifact import Model
from crossmix_lab.comparison.datasets import CohortDatasets
from crossmix_lab.comparison.experiments import Experiment
from crossmix_lab.comparison.fedavg import train_fedavg
from crossmix_lab.comparison.pooled import train_pooled
from crossmix_lab.comparison.scoring import Predictor, ScoredDataset, predict_with_density_rule, score_dataset
from crossmix_lab.simulation.runner import simulate
from crossmix_server.runtime.site_selection import select_participants
from crossmix_server.state.run_store import RunStore


class TrialResult(FrozenModel):
    version: Literal[1] = 1
    classes: Classes
    tests: dict[str, ScoredDataset]
    seconds: float
    sent_bytes: dict[str, int]
    """By site."""
    has_threshold: bool = True
    """If not, the scores only rank patients, so only the AUC is defined."""


@dataclass(frozen=True)
class Trial:
    experiment: Experiment
    seed: int
    datasets: CohortDatasets
    directory: Path

    @property
    def study(self) -> StudyConfig:
        return self.experiment.study.model_copy(update={"seed": self.seed})

    def read_result(self) -> TrialResult | None:
        path = self.directory / "result.json"
        try:
            return TrialResult.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValueError:
            raise CrossmixError(f"{path} is damaged, or from a newer crossmix. Delete it.") from None

    def run(self) -> TrialResult:
        """Train or resume, score every test set, and write `result.json`."""
        tests, device = self.datasets.open_test_sets(self.study.preparation), Device.select_device()
        if self.experiment.mode == "untrained":
            classes, seconds, sent_bytes = self._open_cohorts(device)[0], 0.0, dict[str, int]()
            predict: Predictor = predict_with_density_rule
        else:
            model, seconds, sent_bytes = self._train_model(device)
            classes, predict = model.classes, model.predict_probabilities
        result = TrialResult(
            classes=classes,
            tests={
                name: score_dataset(predict, classes, dataset, self.study) for name, dataset in tests.items()
            },
            seconds=seconds,
            sent_bytes=sent_bytes,
            has_threshold=self.experiment.mode != "untrained",
        )
        write_atomically(self.directory / "result.json", result.model_dump_json().encode())
        return result

    def _train_model(self, device: Device) -> tuple[Model, float, dict[str, int]]:
        """Return the model, the training time in seconds, and the bytes sent by each site."""
        is_federated, started_at = self.experiment.mode == "federated", time.monotonic()
        # An interrupted federated run resumes from its checkpoint, so its earlier time counts too.
        elapsed_path = self.directory / "seconds.txt"
        seconds = float(elapsed_path.read_text()) if is_federated and elapsed_path.exists() else 0.0
        try:
            model, sent_bytes = (self._train_federated if is_federated else self._train_baseline)(device)
        finally:
            seconds += time.monotonic() - started_at
            write_atomically(elapsed_path, f"{seconds}\n".encode())
        return model, seconds, sent_bytes

    def _select_participants(self) -> Mapping[str, object]:
        return select_participants(self.study, dict.fromkeys(self.datasets.site_names, b""))

    def _train_federated(self, device: Device) -> tuple[Model, dict[str, int]]:
        run = RunStore(self.directory / "run")
        with run.lock_for_study(self.study):
            for site in self._select_participants():
                cache = SiteStateDirectory(run.path / "sites" / site).cache
                if cache.exists():
                    shutil.rmtree(cache)
                lock = shutil.ignore_patterns("lock")
                shutil.copytree(self.datasets.get_site_cache(site), cache, ignore=lock, copy_function=os.link)
        simulate(self.datasets.sites, run.path, self.study)
        sent = {name: sum(site.sent_bytes.values()) for name, site in run.read_status().sites.items()}
        return Model.load(run.model, device), sent

    def _open_cohorts(self, device: Device) -> tuple[Classes, dict[str, TrainingCohort]]:
        study, datasets = self.study, self.datasets.open_training_sets(self.study.preparation)
        secret = Secret(self.directory, hashlib.sha256(b"baseline").digest())
        split = {
            site: DatasetSplit(datasets[site], study, secret, trains=True, min_patients_per_label=1)
            for site in self._select_participants()
            if study.is_training_site(site)
        }
        counts = {site: each.count_labels(each.training) for site, each in split.items()}
        classes = Classes.from_site_counts(counts.values(), study)
        sites = {
            site: TrainingCohort(split[site], classes, weights, device)
            for site, weights in classes.compute_site_weights(counts).items()
            if weights
        }
        return classes, sites

    def _train_baseline(self, device: Device) -> tuple[Model, dict[str, int]]:
        study, (_, sites) = self.study, self._open_cohorts(device)
        if self.experiment.mode == "fedavg":
            return train_fedavg(study, sites, device)
        model = train_pooled(study, list(sites.values()), device)
        return model, {name: _count_file_bytes(site) for name, site in sites.items()}


def _count_file_bytes(cohort: TrainingCohort) -> int:
    return sum(read_file_size(file) for index in cohort.scans for file in cohort.dataset.scans[index].files)
