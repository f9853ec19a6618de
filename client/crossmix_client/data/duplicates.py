"""Grouping copies of a scan under one patient, so that no image lies on both sides of a split."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from crossmix_client.data.cache import ScanSummary
from crossmix_client.data.fingerprints import Signature, is_near_duplicate, measure_offset_hu
from crossmix_client.data.labels.assignment import Labelled
from crossmix_common.config.labels import normalize_name

NEIGHBOUR_COUNT = 6
SEARCH_DIMENSIONS = 12
"""Principal components of the thumbnails. With so few, a k-d tree search stays near-linear."""

MAX_FITTED_SCANS = 256
MAX_OFFSET_HU = 0.75


@dataclass(frozen=True)
class DuplicateGroups:
    patients: list[str]
    """For each scan. Patients who share an image, or whose names differ only in case, have one name."""

    conflicts: dict[int, int]
    """For each scan that has a copy with another label, the index of that copy."""

    warnings: list[str]


def group_duplicates(items: Sequence[Labelled], summaries: Sequence[ScanSummary]) -> DuplicateGroups:
    """Find exact and resampled copies among labelled scans, given the summary of each."""
    pairs, warnings = [], []
    for first, second in _iter_duplicate_pairs(summaries):
        a, b = items[first], items[second]
        if summaries[first].content_hash == summaries[second].content_hash:
            warnings.append(f"{b.scan.name} is the same image as {a.scan.name}. Remove one of them.")
        elif normalize_name(a.patient) == normalize_name(b.patient):
            pass  # such as two reconstructions that a table lists for one patient
        elif (
            _has_stated_patient(a)
            and _has_stated_patient(b)
            and measure_offset_hu(summaries[first].signature, summaries[second].signature) > MAX_OFFSET_HU
        ):
            warnings.append(
                f"{b.scan.name} closely resembles {a.scan.name}, but has other HU values and another "
                "patient. If they are of one person, give them one patient."
            )
            continue
        else:
            warnings.append(f"{b.scan.name} is a near-duplicate of {a.scan.name}. They count as one patient.")
        pairs.append((first, second))

    conflicts = {}
    for group in _find_components(len(items), pairs):
        if len(by_label := {items[index].label: index for index in group}) > 1:
            for index in group:
                conflicts[index] = next(i for label, i in by_label.items() if label != items[index].label)

    first_indices: dict[str, int] = {}
    for index, item in enumerate(items):
        pairs.append((first_indices.setdefault(normalize_name(item.patient), index), index))
    patients = [""] * len(items)
    for group in _find_components(len(items), pairs):
        # "ct - Copy" is longer than "ct", so adding a copy does not move its patient across the split.
        original = min(group, key=lambda i: (not _has_stated_patient(items[i]), len(items[i].patient), i))
        for index in group:
            patients[index] = items[first_indices[normalize_name(items[original].patient)]].patient
    return DuplicateGroups(patients, conflicts, warnings)


def _has_stated_patient(item: Labelled) -> bool:
    return bool(item.scan.patient_id) or item.patient != item.scan.patient


def _iter_duplicate_pairs(summaries: Sequence[ScanSummary]) -> Iterator[tuple[int, int]]:
    first_indices: dict[str, int] = {}
    for index, summary in enumerate(summaries):
        if (first := first_indices.setdefault(summary.content_hash, index)) != index:
            yield first, index
    indices = list(first_indices.values())
    signatures = [summaries[index].signature for index in indices]
    for first, second in _find_neighbour_pairs(signatures):
        if is_near_duplicate(signatures[first], signatures[second]):
            yield indices[first], indices[second]


def _find_neighbour_pairs(signatures: Sequence[Signature]) -> list[tuple[int, int]]:
    if len(signatures) < 2:
        return []
    from scipy.spatial import KDTree

    thumbnails = np.array([signature.get_thumbnail() for signature in signatures])
    thumbnails -= thumbnails.mean(axis=0)
    fitted = thumbnails[:: len(thumbnails) // MAX_FITTED_SCANS + 1]
    points = thumbnails @ np.linalg.svd(fitted, full_matrices=False)[2][:SEARCH_DIMENSIONS].T
    # With `eps`, a neighbour may be missed only for one that is at most 1 + eps times as far.
    neighbours = KDTree(points).query(points, min(NEIGHBOUR_COUNT + 1, len(points)), eps=1)[1].tolist()
    return sorted({(min(i, j), max(i, j)) for i, row in enumerate(neighbours) for j in row if i != j})


def _find_components(count: int, pairs: Iterable[tuple[int, int]]) -> Iterable[list[int]]:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.array(list(pairs), int).reshape(-1, 2).T
    components = defaultdict(list)
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(count, count))
    for index, component in enumerate(connected_components(graph, directed=False)[1].tolist()):
        components[component].append(index)
    return components.values()
