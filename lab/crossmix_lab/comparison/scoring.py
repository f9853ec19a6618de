"""Scoring a test set by patient, with a model or with the density rule."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.dataset import Dataset
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.arrays import Floats
from crossmix_common.core.schema import FrozenModel
from crossmix_lab.comparison.density_rule import compute_opacity_fraction

BATCH_VOXELS = 1 << 21

Predictor = Callable[[NDArray[np.int16], NDArray[np.uint8]], Floats]
"""From prepared [scan, z, y, x] HU and masks to [scan, reported class] scores."""


class ScoredDataset(FrozenModel):
    truth: list[int]
    """Each patient's index in the reported classes."""
    probabilities: list[list[float]]
    """[patient, reported class]"""


def map_labels(dataset: Dataset, study: StudyConfig) -> dict[int, str]:
    """Return each scan's class under the study's `labels`, by index, without the excluded scans."""
    mapping = dict(study.labels)
    labels = (mapping.get(record.label, record.label) for record in dataset.records)
    return {index: label for index, label in enumerate(labels) if label}


def score_dataset(
    predict: Predictor, classes: Classes, dataset: Dataset, study: StudyConfig
) -> ScoredDataset:
    """Return each patient's mean score. A patient with scans of several classes counts once in each."""
    patients = defaultdict(list)
    for index, label in map_labels(dataset, study).items():
        if (truth := classes.get_reported_index(label)) is not None:
            patients[dataset.records[index].patient, truth].append(index)
    indices = [index for scans in patients.values() for index in scans]
    batch_size = max(1, BATCH_VOXELS // int(np.prod(study.preparation.shape)))
    batches = (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))
    scores = dict(zip(indices, np.concatenate([predict(*dataset.read(b)) for b in batches]), strict=True))
    return ScoredDataset(
        truth=[truth for _, truth in patients],
        probabilities=[np.mean([scores[i] for i in scans], axis=0).tolist() for scans in patients.values()],
    )


def predict_with_density_rule(hu: NDArray[np.int16], mask: NDArray[np.uint8]) -> Floats:
    """The `Predictor` that scores the positive class by `compute_opacity_fraction`."""
    fractions = compute_opacity_fraction(hu, mask)
    return np.stack([fractions, 1 - fractions], axis=1)
