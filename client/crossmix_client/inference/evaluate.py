"""Evaluation of a model on a labelled directory. Nothing leaves the machine."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np

from crossmix_client.data.dataset import Dataset, open_dataset
from crossmix_client.data.measurements import measure_cached_scan
from crossmix_client.inference.input_check import check_input
from crossmix_client.inference.perturbations import predict_patients
from crossmix_common.config.classes import Classes
from crossmix_common.config.labels import LABEL_MAP_FILE, check_known_labels
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import FrozenModel
from crossmix_common.evaluation.metrics import ClassificationMetrics
from crossmix_common.evaluation.report import NOTICE
from crossmix_common.models.artifact import Model


class Evaluation(FrozenModel):
    version: Literal[1] = 1
    notice: str = NOTICE
    classes: Classes
    scans: int
    scores: ClassificationMetrics
    skipped: dict[str, str]
    """The reason for exclusion, by scan."""

    warnings: tuple[str, ...]


@contextmanager
def open_temporary_dataset(data: Path, model: Model) -> Iterator[Dataset]:
    """Open `data` as a site would, with a temporary cache."""
    with TemporaryDirectory(prefix="crossmix-") as cache:
        yield open_dataset(data, Path(cache), model.preparation)


def evaluate_model(model: Model, data: Path, *, score_unsuitable: bool = False) -> Evaluation:
    """Compute patient-level metrics on the scans in `data` that `model` can judge.

    Args:
        score_unsuitable: Include scans that fail the input check, with the reasons as warnings.
    """
    classes = model.classes
    with open_temporary_dataset(data, model) as dataset:
        labels = {record.label for record in dataset.records}
        check_known_labels(str(data), labels, classes.known_labels, str(data / LABEL_MAP_FILE))
        skipped = {rejection.name: rejection.message for rejection in dataset.refused}
        patients: dict[tuple[int | None, str], list[int]] = defaultdict(list)
        input_warnings = []
        for index, record in enumerate(dataset.records):
            measurements = measure_cached_scan(dataset, index)
            check = check_input(measurements, model.profile, score_unsuitable=score_unsuitable)
            if check.refusals:
                skipped[record.name] = check.refusal_message
            else:
                patients[classes.get_reported_index(record.label), record.patient].append(index)
                input_warnings += [f"{record.name} is unusual: {warning}." for warning in check.warnings]
        if not patients:
            name = dataset.records[0].name
            raise CrossmixError(f"No scan in {data} could be scored. For example, {name}: {skipped[name]}")
        probabilities, _ = predict_patients(model, dataset, list(patients.values()))
    return Evaluation(
        classes=classes,
        scans=sum(map(len, patients.values())),
        scores=ClassificationMetrics.from_probabilities(
            probabilities, np.array([truth for truth, _ in patients]), classes
        ),
        skipped=skipped,
        warnings=(*dataset.warnings, *input_warnings),
    )
