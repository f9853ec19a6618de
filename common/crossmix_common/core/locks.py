"""Process locks, and checks that keep output away from a user's other files."""

from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from crossmix_common.core.errors import CrossmixError

LOCK_TIMEOUT_S = 2
"""Long enough for a holder that is exiting, or for a probe by `is_locked`."""


def acquire_lock(lock_path: Path, busy_message: str) -> AbstractContextManager[object]:
    """Acquire the lock now, and release it when the `with` block ends.

    Raises:
        CrossmixError: With `busy_message`, if another process holds the lock.
    """
    try:
        return FileLock(lock_path, thread_local=False).acquire(timeout=LOCK_TIMEOUT_S)
    except Timeout:
        raise CrossmixError(busy_message) from None


def is_locked(lock_path: Path) -> bool:
    try:
        with FileLock(lock_path).acquire(timeout=0):
            return False
    except Timeout:
        return True


def require_empty_directory(output_directory: Path, *, is_owned: bool) -> None:
    """Reject a non-empty directory, unless `is_owned` says that crossmix wrote its content."""
    if not is_owned and output_directory.exists() and any(output_directory.iterdir()):
        raise CrossmixError(f"{output_directory} holds other files. Give --out a new or empty directory.")


def create_output_directory(output_directory: Path, marker: str) -> None:
    """Create the directory with a file named `marker`, or accept one that already has that file."""
    require_empty_directory(output_directory, is_owned=(output_directory / marker).exists())
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / marker).touch()


def require_outside(output_directory: Path, source: Path) -> None:
    if output_directory.resolve().is_relative_to(source.resolve()):
        raise CrossmixError(
            f"{output_directory} lies inside {source}, which is only read. Give --out another path."
        )
