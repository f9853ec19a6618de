"""A site's labelled scans, prepared once and read at every training step."""

import functools
import hashlib
import math
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.cache import (
    BYTES_PER_VOXEL,
    CacheEntry,
    CachePartition,
    Owner,
    ScanSummary,
    open_partition,
)
from crossmix_client.data.catalog import find_dataset_directory
from crossmix_client.data.discovery import find_scans
from crossmix_client.data.duplicates import group_duplicates
from crossmix_client.data.labels.assignment import Labelled, label_scans
from crossmix_client.data.metadata import ScanMetadata, parse_metadata
from crossmix_client.data.owners import build_owners
from crossmix_client.data.parallel import map_parallel, serial_blas, track_progress
from crossmix_client.data.preprocessing.pipeline import PreparedScan, prepare_scan
from crossmix_client.data.reader import read_volume
from crossmix_client.data.scan import Scan
from crossmix_client.data.volume import ScanRejectedError, ScanRejection
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.rejections import RejectionReason


class InsufficientDiskError(CrossmixError):
    """The cache's disk is too small for the prepared scans."""


@dataclass(frozen=True)
class ScanRecord:
    name: str
    patient: str
    label: str
    scanner: str
    content_hash: str = ""
    """Identifies its voxels, whatever the study's grid and the file's name, time or format."""

    patient_ids: frozenset[str] = frozenset()
    """Every normalized identifier of its patient: names, `study:UID` and the content hash of each scan."""

    metadata: ScanMetadata = field(default_factory=ScanMetadata)

    def encode(self) -> bytes:
        """The record's part of the dataset digest. Batch seeds depend on this format, so it is fixed."""
        fields = (
            f"name={self.name!a}, patient={self.patient!a}, label={self.label!a}, scanner={self.scanner!a}"
        )
        return f"Record({fields})".encode()


@dataclass(frozen=True)
class Dataset:
    records: list[ScanRecord]
    refused: list[ScanRejection]
    digest: str
    """Changes with any record or prepared voxel, and not when the files are merely copied or touched."""

    scans: list[Scan]
    """The source of each record."""

    warnings: list[str]
    forgotten: int
    """The number of scans that were left out because their patients are on the erasure list."""

    entries: list[CacheEntry]
    preparation: PreprocessingConfig

    def read(self, indices: Iterable[int]) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
        """Return the HU and the masks of the records at `indices`, as [scan, z, y, x]."""
        entries = [self.entries[index] for index in indices]
        shape = (len(entries), *self.preparation.shape)
        hu, mask = np.empty(shape, np.int16), np.empty(shape, np.uint8)
        for row, entry in enumerate(entries):
            entry.read_into(hu[row], mask[row])
        return hu, mask


def open_dataset(
    data: Path, cache: Path, preparation: PreprocessingConfig, *, forgotten: Collection[str] = ()
) -> Dataset:
    """Find and label the scans in `data`, and prepare those that `cache` lacks.

    Args:
        forgotten: Patients to leave out, each by any of their identifiers.

    Raises:
        CrossmixError: No scan is usable.
    """
    dataset = build_dataset(data, cache, preparation, forgotten=forgotten)
    if not dataset.records:
        raise CrossmixError(describe_empty_dataset(data, dataset))
    return dataset


def describe_empty_dataset(data: Path, dataset: Dataset) -> str:
    if not dataset.refused:
        return f"{data} holds no usable scan. Put DICOM series or NIfTI files in a directory for each class."
    reason = Counter(rejection.reason for rejection in dataset.refused).most_common(1)[0][0]
    example = next(rejection for rejection in dataset.refused if rejection.reason is reason)
    count = len(dataset.refused)
    return f"{data} holds no usable scan. {count} refused, such as {example.name}: {example.message}"


def build_dataset(
    data: Path, cache: Path, preparation: PreprocessingConfig, *, forgotten: Collection[str] = ()
) -> Dataset:
    """Like `open_dataset`, but the result may be empty."""
    data = find_dataset_directory(data, None)
    if not data.is_dir():
        raise CrossmixError(f"{data} is not a directory. Check the path, and that its disk is mounted.")
    with open_partition(cache, data, forgotten) as partition:
        found = find_scans(data, partition.index)
        labelling = label_scans(data, found.scans)
        partition.owners = build_owners(
            [(item.scan, item.patient, ()) for item in labelling.labelled]
            + [(scan, scan.patient, ()) for scan, _ in labelling.refused]
        )
        forgotten_count = partition.remove_patients(forgotten)
        if found.scans:  # an empty directory may be a disk that is not mounted
            partition.delete_orphans()
        partition.save()  # before any scan is written, so that `purge_patient` can always find it
        labelled = [item for item in labelling.labelled if item.scan.fingerprint in partition.owners]
        outcomes = list(zip(labelled, _fill_cache(labelled, partition, preparation), strict=True))
        items = [item for item, outcome in outcomes if isinstance(outcome, ScanSummary)]
        summaries = [outcome for _, outcome in outcomes if isinstance(outcome, ScanSummary)]
        groups = group_duplicates(items, summaries)
        # Only now are the content hashes known, and with them the copies of a forgotten patient's scans.
        partition.owners |= build_owners(
            (item.scan, patient, [summary.content_hash, item.patient])
            for item, patient, summary in zip(items, groups.patients, summaries, strict=True)
        )
        if copy_count := partition.remove_patients(forgotten):
            partition.delete_orphans()

    rejections = labelling.refused + [
        (item.scan, ScanRejection(item.scan.name, outcome.reason, str(outcome), item.label))
        for item, outcome in outcomes
        if isinstance(outcome, ScanRejectedError)
    ]
    records, scans, digest = [], [], hashlib.sha256()
    for index, (item, summary) in enumerate(zip(items, summaries, strict=True)):
        if index in groups.conflicts:
            rejections.append((item.scan, _reject_conflict(item, items[groups.conflicts[index]])))
        elif owner := partition.owners.get(item.scan.fingerprint):
            records.append(_build_record(item, groups.patients[index], summary, owner))
            scans.append(item.scan)
            digest.update(records[-1].encode() + summary.digest)
    refused = found.refused + [entry for scan, entry in rejections if scan.fingerprint in partition.owners]
    return Dataset(
        records,
        sorted(refused, key=lambda rejection: rejection.name),
        digest.hexdigest(),
        scans,
        labelling.warnings + groups.warnings,
        forgotten_count + copy_count,
        [partition.get_entry(scan.fingerprint, preparation) for scan in scans],
        preparation,
    )


def _build_record(item: Labelled, patient: str, summary: ScanSummary, owner: Owner) -> ScanRecord:
    scan = item.scan
    header = dict(scan.series.attributes) if scan.series else {}
    metadata = parse_metadata({"thickness": f"{summary.slice_step_mm:.3g}"}, header, item.attributes)
    patient_ids = frozenset(owner.patient_ids)
    return ScanRecord(
        scan.name, patient, item.label, scan.scanner, summary.content_hash, patient_ids, metadata
    )


def _reject_conflict(item: Labelled, copy: Labelled) -> ScanRejection:
    message = (
        f"It is labelled '{item.label}', and {copy.scan.name}, which is a copy of it, is labelled "
        f"'{copy.label}'. Remove the wrong one."
    )
    return ScanRejection(item.scan.name, RejectionReason.CONFLICTING_LABELS, message, item.label)


def _fill_cache(
    labelled: list[Labelled], partition: CachePartition, preparation: PreprocessingConfig
) -> list[ScanSummary | ScanRejectedError]:
    entries = [partition.get_entry(item.scan.fingerprint, preparation) for item in labelled]
    outcomes = {index: outcome for index, entry in enumerate(entries) if (outcome := entry.read_result())}
    missing = [index for index in range(len(entries)) if index not in outcomes]
    required_bytes = BYTES_PER_VOXEL * math.prod(preparation.shape) * len(missing)
    if required_bytes > (free_bytes := shutil.disk_usage(partition.path).free):
        raise InsufficientDiskError(
            f"Preparing {len(missing):,} scans needs {required_bytes / 1e9:.1f} GB in "
            f"{partition.path.parents[1]}, and {free_bytes / 1e9:.1f} GB is free. "
            "Free some space, or put the site's home on a larger disk."
        )
    results = map_parallel(
        functools.partial(_prepare_and_measure, preparation), (labelled[index].scan for index in missing)
    )
    for index, result in zip(missing, track_progress(results, "Preparing scans", len(missing)), strict=True):
        if isinstance(result, ScanRejectedError):
            entries[index].write_rejection(result)
            outcomes[index] = result
        else:
            entries[index].write(*result)
            outcomes[index] = result[1]
    return [outcomes[index] for index in range(len(entries))]


@serial_blas
def _prepare_and_measure(
    preparation: PreprocessingConfig, scan: Scan
) -> tuple[PreparedScan, ScanSummary] | ScanRejectedError:
    try:
        volume = read_volume(scan)
        prepared = prepare_scan(volume, preparation)
    except ScanRejectedError as rejection:
        return ScanRejectedError(rejection.reason, str(rejection))  # its traceback would hold the volume
    return prepared, ScanSummary.measure_scan(
        volume, prepared, preparation.max_hu if preparation.lung_mask else None
    )
