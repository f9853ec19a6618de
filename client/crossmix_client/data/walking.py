"""Walking a directory tree, its links and its ZIP archives, visiting each directory once."""

import contextlib
import os
import posixpath
import stat
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from crossmix_client.data.io.archives import ZIP_SUFFIX, list_members

SYSTEM_DIRECTORIES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
"""Prefixes of the names of directories that are skipped."""

FileEntry = tuple[str, int, int]
"""A file's name, its size in bytes, and its modification time in ns or, in an archive, its checksum."""


class Listing(NamedTuple):
    directory: str
    """Relative to the root, which is ""."""

    files: list[FileEntry]
    problems: list[tuple[str, str]]
    """The name and the error message of each entry that cannot be read."""

    link_target: str | None = None
    """If the directory was already visited under another path, that path. The listing is then empty."""


def describe_file(name: str, status: os.stat_result) -> FileEntry:
    return name, status.st_size, status.st_mtime_ns


def describe_open_error(error: OSError) -> str:
    return f"It cannot be opened ({error.strerror or error}). Check its permissions and any link."


def walk_directories(root: Path) -> Iterator[Listing]:
    """List every directory under `root`. Links are followed last, so a real path takes precedence."""
    real_root = root.resolve()
    visited = {str(parent): "" for parent in real_root.parents}
    pending, links = [""], deque[str]()
    while pending or links:
        directory = pending.pop() if pending else links.popleft()
        path = f"{root}/{directory}"
        if (real_path := os.path.realpath(path)) in visited:
            yield Listing(directory, [], [], link_target=visited[real_path])
            continue
        visited[real_path] = directory
        listing, subdirectories = _list_directory(path, directory)
        pending += [name for name, is_link in reversed(subdirectories) if not is_link]
        links += [name for name, is_link in subdirectories if is_link]
        yield from expand_archives(root, listing)


def expand_archives(root: Path, listing: Listing) -> Iterator[Listing]:
    """Yield `listing` without its ZIP archives, and then the directories inside them."""
    files, archived_files = [], defaultdict(list)
    for file in listing.files:
        if not file[0].lower().endswith(ZIP_SUFFIX) or file[0].startswith("._"):
            files.append(file)
            continue
        try:
            members = list_members(root / listing.directory / file[0])
        except OSError as error:
            listing.problems.append((file[0], describe_open_error(error)))
        except ValueError as error:
            listing.problems.append((file[0], str(error)))
        else:
            for member_path, member in members.items():
                *directories, name = member_path.split("/")
                if not any(directory.startswith(SYSTEM_DIRECTORIES) for directory in directories):
                    directory = posixpath.join(listing.directory, file[0], *directories)
                    archived_files[directory].append((name, member.file_size, member.CRC))
    yield listing._replace(files=files)
    yield from (Listing(directory, sorted(entries), []) for directory, entries in archived_files.items())


def _list_directory(path: str, directory: str) -> tuple[Listing, list[tuple[str, bool]]]:
    """Return the listing, and each subdirectory's path with whether it is a link."""
    listing, subdirectories = Listing(directory, [], []), []
    try:
        with contextlib.ExitStack() as stack:
            # By descriptor, so that the directory's path is not resolved again for each of its files.
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            for entry in stack.enter_context(os.scandir(descriptor)):
                try:
                    status = entry.stat()
                except OSError as error:
                    listing.problems.append((entry.name, describe_open_error(error)))
                    continue
                if stat.S_ISREG(status.st_mode):
                    listing.files.append(describe_file(entry.name, status))
                elif stat.S_ISDIR(status.st_mode) and not entry.name.startswith(SYSTEM_DIRECTORIES):
                    subdirectories.append((posixpath.join(directory, entry.name), entry.is_symlink()))
    except OSError as error:
        listing.problems.append(("", describe_open_error(error)))
    listing.files.sort()
    return listing, sorted(subdirectories)
