"""Reading ZIP archives in place. A member's path is the archive's path followed by the member's name."""

import contextlib
import functools
import os
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from crossmix_client.data.volume import MAX_VOXELS

ZIP_SUFFIX = ".zip"
MAX_MEMBER_BYTES = 4 * MAX_VOXELS + (1 << 26)
"""The largest volume as 32-bit numbers, with its header."""

MAX_MEMBERS = 1_000_000
MAX_OPEN_ARCHIVES = 16
_ENCRYPTED_FLAG = 0x1
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""For other methods, `zipfile` either has no decoder or does not bound the memory of a read."""

_ARCHIVE_LOCK = threading.Lock()
"""`ZipFile` counts its open members without a lock of its own."""


def is_archived(path: str) -> bool:
    """Whether a relative path is, or lies inside, a ZIP archive."""
    return f"{ZIP_SUFFIX}/" in f"{path.lower()}/"


def list_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """Return an archive's files by normalized name. Raises `ValueError` with the cause if it is unusable."""
    try:
        return _open_archive(path)[1]
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise ValueError(f"It is a damaged ZIP archive ({error}). Copy or export it again.") from None


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file or an archive member for reading."""
    try:
        file: IO[bytes] = path.open("rb")
    except NotADirectoryError:
        archive_path = next(parent for parent in path.parents if parent.is_file())
        archive, members = _open_archive(archive_path)
        with _ARCHIVE_LOCK:
            file = archive.open(members[path.relative_to(archive_path).as_posix()])
    try:
        yield file
    finally:
        with _ARCHIVE_LOCK:
            file.close()


def read_file_size(path: Path) -> int:
    """Return the size in bytes of a file or an archive member."""
    with open_file(path) as file:
        return file.seek(0, os.SEEK_END)


def _open_archive(path: Path) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    status = path.stat()
    return _open_archive_version(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(MAX_OPEN_ARCHIVES)
def _open_archive_version(
    path: Path, size_bytes: int, mtime_ns: int
) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """Cached, since each slice would otherwise parse the archive's whole table of contents."""
    archive, members = zipfile.ZipFile(path), {}
    if len(archive.infolist()) > MAX_MEMBERS:
        raise ValueError(f"It holds over {MAX_MEMBERS:,} files. Unpack it.")
    for member in archive.infolist():
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise ValueError("It is an encrypted archive. Unpack it, and move the archive elsewhere.")
        if member.compress_type not in _METHODS:
            raise ValueError("It is compressed by another method than Deflate. Unpack it.")
        if member.file_size > MAX_MEMBER_BYTES:
            raise ValueError(
                f"It holds a file of {member.file_size / 1e9:.1f} GB, more than any scan. Unpack it."
            )
        name = member.filename.replace("\\", "/")
        if not name.endswith("/"):
            members["/".join(part for part in name.split("/") if part not in ("", ".", ".."))] = member
    return archive, members
