"""Collecting every identifier of each patient, for erasure and for privacy budgets."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from crossmix_client.data.cache import Owner
from crossmix_client.data.scan import Scan
from crossmix_common.config.labels import normalize_name


def build_owners(scans: Iterable[tuple[Scan, str, Iterable[str]]]) -> dict[str, Owner]:
    """Return the owner of each scan, by fingerprint.

    Args:
        scans: Each scan with its patient, and any further identifiers of that patient.
    """
    fingerprints, scan_names = defaultdict(list), defaultdict(set)
    identifiers: dict[str, set[str]] = defaultdict(set)
    for scan, name, further_ids in scans:
        patient = normalize_name(name)
        fingerprints[patient].append(scan.fingerprint)
        identifiers[patient].update(map(normalize_name, (name, scan.patient, *further_ids)))
        if scan.series and scan.series.study_uid:
            identifiers[patient].add(normalize_name(f"study:{scan.series.study_uid}"))
        scan_names[patient].add(normalize_name(scan.name))
    # An anonymizer may give one PatientID or UID to patients whom the table tells apart.
    patient_counts = Counter(identifier for names in identifiers.values() for identifier in names)
    owners: dict[str, Owner] = {}
    for patient, names in identifiers.items():
        unique = {name for name in names if name == patient or patient_counts[name] == 1}
        owner = Owner(tuple(sorted(unique)), tuple(sorted((names | scan_names[patient]) - unique)))
        owners |= dict.fromkeys(fingerprints[patient], owner)
    return owners
