"""The assignment of a site's patients to the groups whose averages are shared as partners."""

from pathlib import Path
from typing import Literal

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.data.labels.assignment import normalize_name
from crossmix_client.state.json_store import JsonStore
from crossmix_client.state.secret import Secret


class PartnerGroupLedger(JsonStore):
    """A patient stays in one group permanently, because overlapping averages could be subtracted."""

    FILE = "partner-groups.json"

    version: Literal[1] = 1
    groups: tuple[dict[str, str], ...] = ()
    """Keyed hashes: from each patient to the one scan that represents them."""


def assign_groups(cohort: TrainingCohort, group_size: int, home: Path, secret: Secret) -> list[list[int]]:
    """Group the unassigned patients by class, and return the dataset indices of every shareable group.

    A group is shareable if it has at least `group_size` patients and has lost none of its scans.

    Args:
        home: The site's state directory, which holds the ledger.
    """
    split = cohort.split
    index_by_scan = {}
    unassigned_by_label: dict[str, dict[str, str]] = {}
    groups = list(PartnerGroupLedger.load(home).groups)
    assigned = {patient for group in groups for patient in group}
    for index in cohort.scans:
        record = split.dataset.records[index]
        # The fingerprint changes with the files, so a replaced scan cannot be subtracted from its successor.
        names = (normalize_name(record.patient), split.dataset.scans[index].fingerprint)
        patient, scan = (secret.derive_key("partner", name).hex()[:32] for name in names)
        index_by_scan[scan] = index
        if patient not in assigned:
            assigned.add(patient)
            unassigned_by_label.setdefault(split.labels[index], {})[patient] = scan
    for patients in unassigned_by_label.values():
        ordered = sorted(patients.items())
        starts = range(0, len(ordered) - group_size + 1, group_size)
        groups += [dict(ordered[start : start + group_size]) for start in starts]
    PartnerGroupLedger(groups=tuple(groups)).save(home)
    return [
        [index_by_scan[scan] for scan in group.values()]
        for group in groups
        if len(group) >= group_size and set(group.values()) <= index_by_scan.keys()
    ]
