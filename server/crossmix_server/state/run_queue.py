"""The order in which runs use a coordinator. A site takes part in one run at a time."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from crossmix_common.core import locks


class RunQueue:
    """First in, first out. Each run holds a lock on its entry, so a process that dies leaves the queue."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self._directory = directory
        self._queue_lock = FileLock(directory / "queue.lock")

    @contextmanager
    def enqueue_run(self) -> Iterator[Path]:
        """Yield a new entry at the end of the queue, and release it afterwards."""
        with ExitStack() as stack:
            with self._queue_lock:
                number = max([time.time_ns(), *(int(entry.stem) + 1 for entry in self._list_entries())])
                entry = self._directory / f"{number}.entry"
                stack.enter_context(FileLock(entry))
            yield entry

    def count_runs_ahead(self, entry: Path) -> int:
        with self._queue_lock:
            return sum(int(other.stem) < int(entry.stem) for other in self._list_entries())

    def _list_entries(self) -> list[Path]:
        """Return the entries that a process holds, and delete the others."""
        entries = []
        for entry in self._directory.glob("*.entry"):
            if locks.is_locked(entry):
                entries.append(entry)
            else:
                entry.unlink(missing_ok=True)
        return entries
