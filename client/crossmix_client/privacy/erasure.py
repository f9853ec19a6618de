"""Patients who have withdrawn, and detecting a restored backup that may lack the latest of them."""

from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeVar

from crossmix_client.data.cache import find_patient_ids, purge_patient
from crossmix_client.privacy.audit_log import append_event
from crossmix_client.privacy.policy import RequestRejectedError
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.state.json_store import JsonStore
from crossmix_common.config.labels import normalize_name
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages.setup import RejectionCode

Scans = TypeVar("Scans")


class ErasureList(JsonStore):
    """A second copy is kept in the cache, which backups leave out. It survives a restore in place."""

    FILE = "forgotten.json"

    version: Literal[1] = 1
    patients: frozenset[str] = frozenset()
    """Every known identifier of the erased patients: names, `study:UID` and content hashes."""

    matched: frozenset[str] = frozenset()
    """Those that have been traced to their scans, so that `patients` holds their other identifiers too."""

    @classmethod
    def load(cls, home: Path) -> Self:
        stored, copy = super().load(home), super().load(SiteStateDirectory(home).cache)
        return cls(patients=stored.patients | copy.patients, matched=stored.matched | copy.matched)

    def contains_name(self, name: str) -> bool:
        """Whether `name`, a patient's ID or a study's UID, belongs to an erased patient."""
        return not self._normalized.isdisjoint({normalize_name(name), normalize_name(f"study:{name}")})

    @cached_property
    def _normalized(self) -> frozenset[str]:
        return frozenset(map(normalize_name, self.patients))

    def save(self, home: Path) -> None:
        (cache := SiteStateDirectory(home).cache).mkdir(mode=0o700, exist_ok=True)
        super().save(cache)
        super().save(home)
        ErasureListStamp.from_file(home).save(home)


class ErasureListStamp(JsonStore):
    """Identifies the very file that the site wrote. A copy of it has another inode or modification time."""

    FILE = "forgotten-stamp.json"

    version: Literal[1] = 1
    inode: int | None = None
    modified_ns: int | None = None

    @classmethod
    def from_file(cls, home: Path) -> Self:
        if not (path := home / ErasureList.FILE).exists():
            return cls()
        return cls(inode=path.stat().st_ino, modified_ns=path.stat().st_mtime_ns)


def load_erasures(home: Path) -> ErasureList:
    """Return the erasures to apply before scans are used or downloaded.

    Raises:
        RequestRejectedError: `home` was restored from a backup, and `confirm_restore` has not been called.
    """
    if not home.is_dir():
        return ErasureList()
    with ErasureList.create_lock(home):
        if _is_restored(home):
            raise RequestRejectedError(
                RejectionCode.RESTORED,
                "The site's state was restored or copied, so later erasures may be missing. Repeat each with "
                "`crossmix site forget`, then run `crossmix site confirm-restore`.",
            )
        return ErasureList.load(home)


def confirm_restore(home: Path) -> bool:
    """Accept the erasure list as complete. Return whether `home` had been restored."""
    with ErasureList.create_lock(home):
        if was_restored := _is_restored(home):
            append_event(home, "RestoreConfirmed", {})
        ErasureList.load(home).save(home)
    return was_restored


def erase_patient(home: SiteStateDirectory, patient: str) -> int | None:
    """Put every identifier of `patient` on the erasure list, and purge their scans from the cache.

    A running site notices at its next message, and registers again without them.

    Returns:
        The number of scans purged, or None if the name has never matched a scan. It is listed even then.
    """
    name = normalize_name(patient)
    if not (home.name and name):
        raise CrossmixError("The patient's name is empty. Give their PatientID.")
    _extend_list(home.path, {name})
    scan_count = _trace_and_purge(home, name)
    is_matched = name in ErasureList.load(home.path).matched
    append_event(home.path, "PatientErased", {"matched": is_matched, "scans": scan_count})
    return scan_count if is_matched else None


def open_without_erased(
    home: SiteStateDirectory, open_scans: Callable[[Collection[str]], Scans]
) -> tuple[Scans, ErasureList]:
    """Open the site's scans without the erased patients, and return them with the list that was applied.

    A name that was erased before its scans were cached is traced to them now, so that the erasure also
    holds once they are moved or renamed.

    Args:
        open_scans: Fills the cache of `home`, and leaves out the patients with the given identifiers.
    """
    erasures = load_erasures(home.path)
    scans = open_scans(erasures.matched)
    if sum(_trace_and_purge(home, name) for name in sorted(erasures.patients - erasures.matched)):
        erasures = load_erasures(home.path)
        scans = open_scans(erasures.patients)
    return scans, erasures


def _trace_and_purge(home: SiteStateDirectory, name: str) -> int:
    if patient_ids := find_patient_ids(home.cache, name):
        _extend_list(home.path, patient_ids | {name}, are_matched=True)
    return purge_patient(home.cache, name)


def _extend_list(home: Path, patient_ids: set[str], *, are_matched: bool = False) -> None:
    with ErasureList.create_lock(home):
        was_restored, erasures = _is_restored(home), ErasureList.load(home)
        matched = erasures.matched | patient_ids if are_matched else erasures.matched
        erasures.save_changes(home, patients=erasures.patients | patient_ids, matched=matched)
        if was_restored:  # only `confirm_restore` may clear that
            ErasureListStamp(modified_ns=0).save(home)


def _is_restored(home: Path) -> bool:
    """A directory without a stamp is new or from an earlier release, and is stamped now."""
    if not (home / ErasureListStamp.FILE).exists():
        ErasureList.load(home).save(home)
    return ErasureListStamp.load(home) != ErasureListStamp.from_file(home)
