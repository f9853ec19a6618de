"""The prepared scans on a site's disk. Everything here can be rebuilt from the scans.

    CACHE/v2/<data directory>/index             the headers' summaries, and each prepared scan's patient
    CACHE/v2/<data directory>/<scan>.<grid>     a prepared scan, or the reason why it was rejected

Names are hashes, so a changed scan or setting gets a new file. Each file is written atomically.
"""

import contextlib
import hashlib
import json
import math
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from pydantic import TypeAdapter

from crossmix_client.data.directories import DirectorySummary, ScanPart, compute_fingerprint
from crossmix_client.data.discovery import DiscoveryIndex
from crossmix_client.data.fingerprints import Signature, compute_content_hash, compute_signature
from crossmix_client.data.io.dicom.lung_profile import LungProfile
from crossmix_client.data.preprocessing.pipeline import PreparedScan
from crossmix_client.data.preprocessing.resampling import permute_axes
from crossmix_client.data.preprocessing.spectrum import measure_spectrum
from crossmix_client.data.volume import ScanRejectedError, Volume
from crossmix_common.config.labels import normalize_name
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.arrays import Floats
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.core.rejections import RejectionReason

VERSION = 2
"""Increment it when the layout changes, or when the same files would be read or prepared differently."""

CONTACT_SHEET = "contact-sheet.png"
BYTES_PER_VOXEL = 3
_REMOVED_MESSAGE = "A prepared scan was removed while in use. Start again to continue without it."


class ScanSummary(NamedTuple):
    """What is measured on a scan when it is prepared."""

    digest: bytes
    """The SHA-256 of the prepared HU and mask."""

    content_hash: str
    signature: Signature
    extent_mm: tuple[float, ...]
    """Of the prepared grid, along z, y and x."""

    slice_step_mm: float
    """Of the source volume, from feet to head."""

    spectrum: tuple[tuple[float, ...], ...]

    @classmethod
    def measure_scan(cls, volume: Volume, prepared: PreparedScan, max_hu: int | None) -> "ScanSummary":
        return cls(
            hashlib.sha256(prepared.hu.tobytes() + prepared.mask.tobytes()).digest(),
            compute_content_hash(volume),
            compute_signature(volume, prepared.hu, max_hu),
            tuple(prepared.extent_mm.tolist()),
            float(permute_axes(volume).spacing_mm[0]),
            tuple(map(tuple, measure_spectrum(volume).tolist())),
        )


class Owner(NamedTuple):
    """The normalized names under which a scan's patient can be erased."""

    patient_ids: tuple[str, ...]
    """Those that identify this patient and no other."""

    other_names: tuple[str, ...]


_SUMMARY = TypeAdapter(ScanSummary)
_INDEX = TypeAdapter(tuple[dict[str, DirectorySummary], dict[str, LungProfile], dict[str, Owner]])


@dataclass(frozen=True)
class CacheEntry:
    """One scan on one grid: its HU, its mask and its `ScanSummary`."""

    path: Path
    shape: tuple[int, int, int]

    def read_result(self) -> ScanSummary | ScanRejectedError | None:
        """Return the summary, the rejection, or None if the scan has not been prepared."""
        with contextlib.suppress(FileNotFoundError, ValueError), self.path.open("rb", buffering=0) as file:
            file.seek(BYTES_PER_VOXEL * math.prod(self.shape))
            return _SUMMARY.validate_python(msgpack.unpackb(file.readall(), use_list=False))
        with contextlib.suppress(FileNotFoundError, ValueError):
            reason, message = json.loads(self._rejection_path.read_bytes())
            return ScanRejectedError(RejectionReason(reason), message)
        return None

    def read_summary(self) -> ScanSummary:
        if not isinstance(outcome := self.read_result(), ScanSummary):
            raise CrossmixError(_REMOVED_MESSAGE)
        return outcome

    def read_extent_mm(self) -> Floats:
        return np.array(self.read_summary().extent_mm)

    def read_spectrum(self) -> Floats:
        return np.array(self.read_summary().spectrum)

    def write(self, prepared: PreparedScan, summary: ScanSummary | None = None) -> None:
        """Without `summary`, the voxels can be read and the scan still counts as not prepared."""
        content = prepared.hu.tobytes() + prepared.mask.tobytes() + msgpack.packb(summary)
        write_atomically(self.path, content, mode=0o600)

    def write_rejection(self, rejection: ScanRejectedError) -> None:
        if rejection.reason is not RejectionReason.UNREADABLE:  # a disk or a permission may recover
            content = json.dumps([rejection.reason, str(rejection)]).encode()
            write_atomically(self._rejection_path, content, mode=0o600)

    def read_into(self, hu: NDArray[np.int16], mask: NDArray[np.uint8]) -> None:
        """Copy from the page cache. A memory map would cost page faults, and count as memory in use."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            if file.readinto(hu.data) + file.readinto(mask.data) == hu.nbytes + mask.nbytes:
                return
        raise CrossmixError(_REMOVED_MESSAGE)

    @property
    def _rejection_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.refused")


class CachePartition:
    """The part of a cache that belongs to one data directory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = DiscoveryIndex()
        self.owners: dict[str, Owner] = {}
        """By scan fingerprint."""

        self._saved = b""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):  # a damaged index is rebuilt
            self._saved = (path / "index").read_bytes()
            content = msgpack.unpackb(self._saved, use_list=False, unicode_errors="surrogateescape")
            self.index.directories, self.index.profiles, self.owners = _INDEX.validate_python(content)

    def get_entry(self, scan_fingerprint: str, preparation: PreprocessingConfig) -> CacheEntry:
        return CacheEntry(
            self.path / f"{scan_fingerprint}.{compute_fingerprint(preparation.cache_key)[:12]}",
            preparation.shape,
        )

    def save(self) -> None:
        content = msgpack.packb(
            (self.index.directories, self.index.profiles, self.owners), unicode_errors="surrogateescape"
        )
        if content != self._saved:
            write_atomically(self.path / "index", content, mode=0o600)
            self._saved = content

    def find_owners(self, patients: Collection[str]) -> dict[str, Owner]:
        """Return the scans of `patients`, who are given by any of their names, by fingerprint."""
        names = {normalize_name(patient) for patient in patients}
        return {key: owner for key, owner in self.owners.items() if not all(map(names.isdisjoint, owner))}

    def remove_patients(self, patients: Collection[str]) -> int:
        """Drop the patients from the index, and return how many scans they had."""
        names, removed = {normalize_name(patient) for patient in patients}, self.find_owners(patients)
        for key, owner in removed.items():
            names.update(*owner)
            del self.owners[key]
        for directory, summary in list(self.index.directories.items()) if names else ():
            if any(not names.isdisjoint(_list_patient_names(part)) for part in summary.parts):
                del self.index.directories[directory]
        return len(removed)

    def delete_orphans(self) -> None:
        """Delete the files that belong to no scan, including those that a crash left half written."""
        for path in self.path.iterdir():
            if path.name != "index" and path.name.partition(".")[0] not in self.owners:
                path.unlink()


@contextlib.contextmanager
def open_partition(cache: Path, data: Path, forgotten: Collection[str]) -> Iterator[CachePartition]:
    """Lock the cache, and save the index on exit, even after an interrupt, without `forgotten` patients."""
    with _lock_cache(cache):
        path = cache / f"v{VERSION}" / compute_fingerprint(data.resolve().as_posix())
        path.mkdir(parents=True, exist_ok=True)
        partition = CachePartition(path)
        try:
            yield partition
        finally:
            partition.remove_patients(forgotten)
            partition.save()


def find_patient_ids(cache: Path, patient: str) -> set[str]:
    """Return `ScanRecord.patient_ids` of a patient, who is named as in `purge_patient`."""
    with _lock_cache(cache):
        return {
            patient_id
            for path in cache.glob(f"v{VERSION}/*/")
            for owner in CachePartition(path).find_owners([patient]).values()
            for patient_id in owner.patient_ids
        }


def purge_patient(cache: Path, patient: str) -> int:
    """Delete a patient's prepared scans and index entries, and return the number of scans.

    Args:
        patient: The table's patient, the DICOM PatientID or a scan's name, in any letter case.
    """
    removed_count = 0
    with _lock_cache(cache):
        for path in cache.glob(f"v{VERSION}/*/"):
            partition = CachePartition(path)
            removed_count += partition.remove_patients([patient])
            partition.delete_orphans()
            partition.save()
        if removed_count:
            (cache / CONTACT_SHEET).unlink(missing_ok=True)
    return removed_count


@contextlib.contextmanager
def _lock_cache(cache: Path) -> Iterator[None]:
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        for other in cache.glob("v[0-9]*/"):
            if other.name != f"v{VERSION}" and any(other.glob("*/index")):
                shutil.rmtree(other)
                (cache / CONTACT_SHEET).unlink(missing_ok=True)
        yield


def _list_patient_names(part: ScanPart) -> list[str]:
    if part.series:
        return [normalize_name(part.series.patient_id), normalize_name(part.series.study_uid)]
    return [normalize_name(f"{part.directory}/{part.names[0]}".lstrip("/"))]
