"""Running every experiment with every seed, and reusing the results in the output directory."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from joblib import Parallel, cpu_count, delayed

from crossmix_client.data.dataset import Dataset
from crossmix_common.config.classes import Classes
from crossmix_common.config.labels import STUDY_MAP_LOCATION, check_known_labels, check_spellings
from crossmix_common.config.study import StudyConfig
from crossmix_common.core import locks
from crossmix_common.core.errors import CrossmixError
from crossmix_lab.comparison.datasets import CohortDatasets
from crossmix_lab.comparison.experiments import Experiment
from crossmix_lab.comparison.scoring import map_labels
from crossmix_lab.comparison.table import Table
from crossmix_lab.comparison.trial import Trial, TrialResult

log = logging.getLogger(__name__)


def run_comparison(
    cohort: Path,
    output_directory: Path,
    experiments: Sequence[Experiment],
    seeds: Sequence[int],
    jobs: int = 1,
) -> Table:
    """Write `table.md`, `table.csv` and `plot.png` in `output_directory`.

    Args:
        cohort: A directory with `sites/` and one or more labelled test sets.
        jobs: The number of runs that train in parallel.

    Raises:
        CrossmixError: A run failed. The other runs finish first, and are in the table.
    """
    datasets = CohortDatasets.from_directory(cohort, output_directory / "prepared")
    locks.require_outside(output_directory, cohort)
    locks.create_output_directory(output_directory, ".crossmix-comparison")
    with locks.acquire_lock(
        output_directory / ".lock",
        f"A comparison is running in {output_directory}. Wait, or give another --out.",
    ):
        trials = list(_iter_trials(datasets, output_directory / "runs", experiments, seeds))
        pending = list({trial.directory: trial for trial in trials if trial.read_result() is None}.values())
        log.info("%d of %d runs remain.", len(pending), len(trials))
        jobs, failures = max(1, min(jobs, len(pending))), []
        threads = torch.get_num_threads() if jobs == 1 else max(1, cpu_count() // jobs)
        outcomes = Parallel(jobs, return_as="generator_unordered", batch_size=1)(
            delayed(_try_trial)(trial, threads) for trial in pending
        )
        for finished_count, (name, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, TrialResult):
                log.info("%d of %d: %s took %.0f s.", finished_count, len(pending), name, outcome.seconds)
            else:
                failures.append(f"{name}: {outcome}")
                log.warning("%s", failures[-1])
        results: dict[str, list[TrialResult]] = {}
        for trial in trials:
            if result := trial.read_result():
                results.setdefault(trial.experiment.label, []).append(result)
        table = Table(results)
        if results:
            table.write(output_directory)
        if not failures:  # results get shared, so they must not contain scans
            shutil.rmtree(datasets.cache)
    if failures:
        listed = "".join(f"\n  - {failure}" for failure in failures)
        raise CrossmixError(f"These runs failed. Any others are in {output_directory / 'table.md'}.{listed}")
    return table


def _iter_trials(
    full_cohort: CohortDatasets, runs: Path, experiments: Sequence[Experiment], seeds: Sequence[int]
) -> Iterator[Trial]:
    """A run's directory name is a digest of its settings and data, so a stale result is never reused."""
    min_site_count = min(
        (experiment.sites for experiment in experiments if experiment.sites is not None), default=0
    )
    opened = {}
    for experiment in experiments:
        preparation = experiment.study.preparation
        if (key := (experiment.sites, preparation)) not in opened:
            datasets = (
                full_cohort
                if experiment.sites is None
                else full_cohort.select_sites(experiment.sites, min_site_count, preparation)
            )
            opened[key] = (
                datasets,
                datasets.open_training_sets(preparation),
                datasets.open_test_sets(preparation),
            )
        datasets, sites, tests = opened[key]
        _check_labels(experiment.study, sites, tests)
        data = [(name, dataset.digest) for name, dataset in (*sites.items(), *tests.items())]
        settings = experiment.study.model_copy(update={"seed": 0}).digest
        digest = hashlib.sha256(
            ascii([version("crossmix"), experiment.mode, settings, data]).encode()
        ).hexdigest()
        directory = runs / f"{experiment.label.split()[0]}-{digest[:10]}"
        for seed in seeds[:1] if experiment.mode == "untrained" else seeds:
            yield Trial(experiment, seed, datasets, directory / f"seed{seed}")


def _check_labels(study: StudyConfig, sites: Mapping[str, Dataset], tests: Mapping[str, Dataset]) -> None:
    """Require every test set to hold each reported class, and no label that the models will lack."""
    labels = {name: set(map_labels(dataset, study).values()) for name, dataset in sites.items()}
    check_spellings(labels, study.classes, study.positive)
    counts = [
        dict.fromkeys(names.intersection(study.classes) if study.classes else names, 1)
        for names in labels.values()
    ]
    classes = Classes.from_site_counts(counts, study)
    for name, dataset in tests.items():
        test_labels = set(map_labels(dataset, study).values())
        known = sorted(set(classes.known_labels).union(*labels.values()))
        check_known_labels(f"The test set '{name}'", test_labels, known, STUDY_MAP_LOCATION)
        found = set(map(classes.get_reported_index, test_labels))
        if missing := [label for index, label in enumerate(classes.reported) if index not in found]:
            raise CrossmixError(f"The test set '{name}' has no scan of '{missing[0]}'. Add some, or move it.")


def _try_trial(trial: Trial, threads: int) -> tuple[str, TrialResult | str]:
    name = f"{trial.experiment.label}, seed {trial.seed}"
    torch.set_num_threads(threads)
    logging.getLogger("crossmix_server").setLevel(logging.WARNING)
    try:
        return name, trial.run()
    except CrossmixError as error:
        return name, str(error)
