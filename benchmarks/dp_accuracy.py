"""The AUC that patient-level DP-SGD costs, on a synthetic cohort of the MINI paper's size.

    python benchmarks/dp_accuracy.py DIRECTORY --jobs 9

It trains the default study without DP and at each ε, with each seed. DIRECTORY keeps the cohort and the runs.
"""

import argparse
import json
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from crossmix_client.data.dataset import Dataset, open_dataset
from crossmix_common.config.study import StudyConfig
from crossmix_common.evaluation.metrics import ClassificationMetrics
from crossmix_common.evaluation.report import REPORT_FILE, Report
from crossmix_common.models.artifact import Model
from crossmix_lab.simulation.runner import simulate
from crossmix_lab.synthetic import cohort
from crossmix_server.state.run_store import RunStore

SCAN_COUNT = 2170
TEST_SETS = ("external", "swapped")


def scale_sites() -> dict[str, cohort.Site]:
    """Return the reference cohort's sites, with `SCAN_COUNT` scans in the same proportions."""
    sizes = np.cumsum([0, *(site.scans for site in cohort.SITES.values())])
    counts = np.diff(np.round(sizes * SCAN_COUNT / sizes[-1])).astype(int).tolist()
    return {
        name: replace(site, scans=n) for (name, site), n in zip(cohort.SITES.items(), counts, strict=True)
    }


def prepare_cohort(directory: Path, study: StudyConfig) -> list[Dataset]:
    """Write the cohort unless `directory` holds one, and prepare each site's scans for `study`."""
    if not (directory / "cohort").exists():
        cohort.write_cohort(directory / "cohort", scale_sites(), seed=0)
    return [
        open_dataset(site, directory / "caches" / site.name / "cache", study.preparation)
        for site in sorted((directory / "cohort" / "sites").iterdir())
    ]


def open_test_set(directory: Path, name: str, study: StudyConfig) -> Dataset:
    return open_dataset(directory / "cohort" / name, directory / "test-cache", study.preparation)


def simulate_with_cache(directory: Path, run: Path, study: StudyConfig) -> None:
    """Simulate with hard links to the scans of `prepare_cohort`, so that they are prepared only once."""
    if not run.exists():
        with RunStore(run).lock_for_study(study):
            ignore = shutil.ignore_patterns("lock")
            shutil.copytree(directory / "caches", run / "sites", copy_function=os.link, ignore=ignore)
    simulate(directory / "cohort" / "sites", run, study)


def measure_auc(model: Model, dataset: Dataset) -> float:
    indices = range(len(dataset.records))
    probabilities = np.concatenate([model.predict_probabilities(*dataset.read([index])) for index in indices])
    truth = np.array([model.classes.get_reported_index(record.label) for record in dataset.records])
    auc = ClassificationMetrics.from_probabilities(probabilities, truth, model.classes).auc
    assert auc  # each test set holds every class
    return round(auc.value, 4)


def train_and_score(directory: Path, epsilon: float | None, seed: int) -> dict[str, object]:
    torch.set_num_threads(1)
    study = StudyConfig.from_preset(positive="covid", seed=seed, dp_epsilon=epsilon)
    run = directory / f"epsilon-{epsilon}-seed-{seed}"
    simulate_with_cache(directory, run, study)
    report, model = Report.model_validate_json((run / REPORT_FILE).read_bytes()), Model.load(run)
    guarantees = [site.dp_guarantee for site in report.sites.values() if site.dp_guarantee]
    result = {
        "dp_epsilon": epsilon,
        "seed": seed,
        **{name: measure_auc(model, open_test_set(directory, name, study)) for name in TEST_SETS},
        "epsilon": max((item.epsilon for item in guarantees), default=None),
        "epsilon_under_collusion": max((item.epsilon_under_collusion for item in guarantees), default=None),
    }
    print(json.dumps(result), flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[8, 2])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="How many runs train at once, on one core each.")
    arguments = parser.parse_args()
    directory, epsilons = arguments.directory.absolute(), [*arguments.epsilons, None]
    prepare_cohort(directory, study := StudyConfig.from_preset())
    for name in TEST_SETS:
        open_test_set(directory, name, study)
    jobs = [(epsilon, seed) for seed in range(arguments.seeds) for epsilon in epsilons]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(partial(train_and_score, directory), *zip(*jobs, strict=True)))
    for epsilon in epsilons:
        for name in TEST_SETS:
            aucs = np.array([result[name] for result in results if result["dp_epsilon"] == epsilon])
            print(f"ε = {epsilon}, {name} AUC: {aucs.mean():.3f} ({aucs.min():.3f} to {aucs.max():.3f})")


if __name__ == "__main__":
    main()
