"""A site's scans as one study uses them: labelled, and split by patient into training and held-out sets."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from crossmix_client.data.dataset import Dataset
from crossmix_client.data.inclusion import find_failed_rule
from crossmix_client.state.secret import Secret
from crossmix_common.config.labels import are_spellings
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.rejections import RejectionReason


class DatasetSplit:
    """`training`, `held_out` and the keys of `labels` are indices into `dataset.records`.

    Args:
        trains: If false, every labelled scan is held out.
        min_patients_per_label: A label that `study` does not name is excluded if fewer patients have it.
    """

    def __init__(
        self,
        dataset: Dataset,
        study: StudyConfig,
        secret: Secret,
        *,
        trains: bool,
        min_patients_per_label: int,
    ) -> None:
        failed_rules = [find_failed_rule(record.metadata, study.cohort) for record in dataset.records]
        self.excluded_by_rule = Counter(filter(None, failed_rules))
        assignments = _read_split_column(dataset) if study.cohort.use_split_column else {}
        if assignments or self.excluded_by_rule:  # the label table's columns then decide the batches too
            selection = repr((dataset.digest, failed_rules, sorted(assignments.items()))).encode()
            dataset = replace(dataset, digest=hashlib.sha256(selection).hexdigest())
        self.dataset = dataset
        included = [index for index, rule in enumerate(failed_rules) if rule is None]
        self.labels = _select_labels(dataset, included, study, min_patients_per_label)
        training_patients = {
            patient
            for patient in self.group_by_patient(self.labels)
            if not assignments.get(patient, is_held_out(secret, patient, study.holdout))
        }
        # A class must not lose all its patients to the random split.
        for label in set(self.labels.values()):
            patients = self.group_by_patient(index for index, name in self.labels.items() if name == label)
            if training_patients.isdisjoint(patients):
                training_patients.update(patients.keys() - assignments.keys())
        self.training = [
            index for index in self.labels if trains and dataset.records[index].patient in training_patients
        ]
        self.held_out = sorted(set(self.labels) - set(self.training))

    def count_labels(self, indices: Iterable[int]) -> dict[str, int]:
        return dict(sorted(Counter(self.labels[index] for index in indices).items()))

    def count_training_patients(self) -> dict[str, int]:
        """Return the number of training patients by label, each under the label of their first scan."""
        return self.count_labels(indices[0] for indices in self.group_by_patient(self.training).values())

    def count_rejections(self) -> dict[RejectionReason, int]:
        counts = Counter(rejection.reason for rejection in self.dataset.refused)
        counts[RejectionReason.INCLUSION_RULE] = excluded_count = self.excluded_by_rule.total()
        counts[RejectionReason.NO_LABEL] += len(self.dataset.records) - excluded_count - len(self.labels)
        return dict(+counts)

    def group_by_patient(self, indices: Iterable[int]) -> dict[str, list[int]]:
        patients = defaultdict(list)
        for index in indices:
            patients[self.dataset.records[index].patient].append(index)
        return dict(patients)


def is_held_out(secret: Secret, patient: str, holdout: float) -> bool:
    """Decide by a keyed hash of `patient`, so that new scans never move a patient across the split."""
    return int.from_bytes(secret.derive_key("split", patient)) / 2**256 < holdout


def _read_split_column(dataset: Dataset) -> dict[str, bool]:
    """Return whether each patient with a `split` is held out. One test scan holds out all their scans."""
    assignments: dict[str, bool] = {}
    for record in dataset.records:
        if record.metadata.split:
            assignments[record.patient] = assignments.get(record.patient) or record.metadata.split == "test"
    return assignments


def _select_labels(
    dataset: Dataset, indices: list[int], study: StudyConfig, min_patients_per_label: int
) -> dict[int, str]:
    """Scans filed by patient have names for labels, so a rare label is used only if the study names it."""
    mapping = dict(study.labels)
    records = dataset.records
    labels = {index: mapping.get(records[index].label, records[index].label) for index in indices}
    patients = Counter(label for label, _ in {(labels[index], records[index].patient) for index in indices})
    common = [label for label, count in patients.items() if label and count >= min_patients_per_label]
    if study.classes:  # another spelling of a listed class is reported, so that the coordinator refuses it
        common = [label for label in common if any(are_spellings(label, name) for name in study.classes)]
    usable = {study.positive, *study.classes, *common}
    return {index: label for index, label in labels.items() if label in usable}
