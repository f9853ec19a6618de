"""A site's training scans for one run's classes, and batches of them on the device."""

from collections.abc import Mapping, Sequence

import numpy as np

from crossmix_client.data.loading import load_scans
from crossmix_client.data.split import DatasetSplit
from crossmix_common.config.classes import Classes
from crossmix_common.core.device import Device, to_device
from crossmix_common.models.inputs import ScanBatch


class TrainingCohort:
    """The training scans of `split` whose labels are among `classes`.

    Args:
        class_weights: This site's fraction of a class-balanced global batch, by class. Empty at a site that
            only evaluates.
    """

    def __init__(
        self, split: DatasetSplit, classes: Classes, class_weights: Mapping[str, float], device: Device
    ) -> None:
        self.split, self.dataset, self.classes, self.device = split, split.dataset, classes, device
        self.scans = [index for index in split.training if split.labels[index] in classes.trained]
        self.patients = split.group_by_patient(self.scans)
        self.weight = sum(class_weights.values())
        """This site's fraction of the global batch."""
        counts, labels = split.count_labels(self.scans), [split.labels[index] for index in self.scans]
        self.probabilities = (
            np.array([class_weights[label] / counts[label] for label in labels]) / self.weight
        )
        """Of sampling each of `scans`, so that classes are drawn in proportion to their weights."""

    def load_batch(self, indices: Sequence[int]) -> ScanBatch:
        """Load the scans at `indices` of the dataset, with one-hot targets."""
        labels = [self.split.labels[index] for index in indices]
        target = np.array([[label == name for name in self.classes.trained] for label in labels], np.float32)
        hu, mask = load_scans([self.dataset.entries[index] for index in indices], self.device.torch_device)
        return ScanBatch(hu, mask, to_device(target, hu.device), indices)

    def sample_batch(self, size: int, rng: np.random.Generator) -> ScanBatch:
        return self.load_batch(rng.choice(self.scans, size, p=self.probabilities).tolist())
