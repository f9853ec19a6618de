"""The run directories that have been started from a coordinator's home."""

import hashlib
import os
from pathlib import Path

from crossmix_common.core.files import write_atomically

LAST_RUN = "last-run.txt"
INDEX_DIRECTORY = "run-index"


def register_run(home: Path, run_directory: Path) -> None:
    """Add `run_directory` to the index. Each run has its own file, so writers need no lock."""
    path = os.fsencode(run_directory.absolute())
    write_atomically(home / INDEX_DIRECTORY / f"{hashlib.sha256(path).hexdigest()}.txt", path)


def list_runs(home: Path) -> list[Path]:
    """Return the run directories, in the order in which they were last started."""
    entries = sorted((home / INDEX_DIRECTORY).glob("*.txt"), key=lambda entry: entry.stat().st_mtime_ns)
    paths = [_read_path(entry) for entry in entries]
    last_run = read_last_run(home)  # releases before 0.4.0 recorded only this one
    return paths if last_run is None or last_run in paths else [last_run, *paths]


def write_last_run(home: Path, run_directory: Path) -> None:
    """Make `run_directory` the default of `status`, `stop` and `monitor`."""
    write_atomically(home / LAST_RUN, os.fsencode(run_directory.absolute()))


def read_last_run(home: Path) -> Path | None:
    return _read_path(home / LAST_RUN) if (home / LAST_RUN).exists() else None


def _read_path(entry: Path) -> Path:
    return Path(os.fsdecode(entry.read_bytes()))
