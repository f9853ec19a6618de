"""A log of every message sent and every operator's decision. Each line holds the previous line's hash."""

import hashlib
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock

from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import FrozenModel

LOG_FILE = "audit.jsonl"
HEAD_FILE = "audit.head"
"""The log's length and last hash, which reveal a truncated log."""

LOCK_FILE = "audit.lock"

TAIL_BYTES = 1 << 18
"""More than the longest entry."""

GENESIS_HASH = "0" * 64

EventKind = Literal["StudyApproved", "StudyRejected", "PolicyChanged", "PatientErased", "RestoreConfirmed"]
"""Entries that record a decision at the site. All others record a message."""


class AuditEntry(FrozenModel):
    version: Literal[1] = 1
    previous: str
    time: datetime
    run: str | None
    kind: str
    bytes: int
    sha256: str
    detail: dict[str, Any]

    @property
    def is_message(self) -> bool:
        return self.kind not in get_args(EventKind)


def _hash_bytes(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _read_head(home: Path) -> tuple[int, str]:
    try:
        length, last = (home / HEAD_FILE).read_text().split()
        return int(length), last
    except (FileNotFoundError, ValueError):
        return 0, GENESIS_HASH


def append_event(home: Path, kind: EventKind, detail: dict[str, Any]) -> None:
    """Record a decision at the site. `detail` must name no patient, since operators export the log."""
    append_entry(home, run=None, kind=kind, body=b"", detail=detail)


def append_entry(home: Path, *, run: str | None, kind: str, body: bytes, detail: dict[str, Any]) -> None:
    """Record the size and hash of `body`. The message may leave once this returns, with the entry on disk."""
    with FileLock(home / LOCK_FILE):
        _write_entry(home, run, kind, body, detail)


def _write_entry(home: Path, run: str | None, kind: str, body: bytes, detail: dict[str, Any]) -> None:
    with (home / LOG_FILE).open("a+b", buffering=0) as log:
        start = log.seek(max(log.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        complete_lines, newline, partial_line = log.read().rpartition(b"\n")
        length = start + len(complete_lines) + len(newline)
        previous = _hash_bytes(complete_lines.rpartition(b"\n")[2]) if newline else GENESIS_HASH
        if partial_line:  # from a crash or a full disk; its message was never sent
            log.truncate(length)
        if length <= (head := _read_head(home))[0]:
            previous = head[1]  # so that appending does not repair a log whose end was changed
        entry = AuditEntry(
            previous=previous,
            time=datetime.now(UTC),
            run=run,
            kind=kind,
            bytes=len(body),
            sha256=_hash_bytes(body),
            detail=detail,
        )
        line = entry.model_dump_json().encode()
        if log.write(line + b"\n") <= len(line):
            raise OSError(f"{home / LOG_FILE} could not be written completely. Free some disk space.")
        os.fsync(log.fileno())
    with os.fdopen(os.open(home / HEAD_FILE, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
        file.write(f"{length + len(line) + 1:020} {_hash_bytes(line)}\n")


def iter_verified_entries(home: Path) -> Iterator[tuple[AuditEntry, str]]:
    """Yield each entry with its hash, and raise `CrossmixError` where the hash chain is broken."""
    path, (head_length, head_hash) = home / LOG_FILE, _read_head(home)
    hint = "Keep the file as evidence, and compare it with a backup."
    previous, length = GENESIS_HASH, 0
    if path.exists():
        with path.open("rb") as log:
            for number, line in enumerate(log, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    entry = AuditEntry.model_validate_json(line)
                except ValueError:
                    raise CrossmixError(f"Line {number} of {path} is damaged. {hint}") from None
                if entry.previous != previous:
                    raise CrossmixError(f"{path} was changed at or just before line {number}. {hint}")
                previous = _hash_bytes(line[:-1])
                if length < head_length <= length + len(line) and previous != head_hash:
                    raise CrossmixError(f"{path} was changed at line {number}. {hint}")
                length += len(line)
                yield entry, previous
    if length < head_length:
        raise CrossmixError(f"{path} has lost its last entries. {hint}")
