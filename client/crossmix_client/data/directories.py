"""Summarizing the scans in one directory from their headers."""

import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgpack

from crossmix_client.data.io import nifti, raw_volumes
from crossmix_client.data.io.dicom.headers import Geometry, Slice, read_slices
from crossmix_client.data.io.dicom.lung_profile import select_sample_indices
from crossmix_client.data.io.dicom.series import Series, get_series_key, is_same_geometry
from crossmix_client.data.walking import SYSTEM_DIRECTORIES, FileEntry, Listing, describe_open_error

VOLUME_SUFFIXES = (*nifti.SUFFIXES, *raw_volumes.SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tar.gz", ".tgz", ".iso")
UNSUPPORTED_SUFFIXES = (".hdr", ".npy", ".npz")


class SliceLocation(NamedTuple):
    height_mm: float
    """Along the normal of its series."""

    file_index: int
    """In `ScanPart.names`."""

    frame: int


class ScanPart(NamedTuple):
    """The files of one scan in one directory."""

    directory: str
    packed_names: bytes
    """Compressed, because a site can hold millions of long names."""

    fingerprint: str
    series: Series | None
    """None for a NIfTI, NRRD or MetaImage file."""

    samples: tuple[SliceLocation, ...] = ()
    """The slices from which its content is judged."""

    @property
    def names(self) -> list[str]:
        return os.fsdecode(zlib.decompress(self.packed_names)).split("/")


class DirectorySummary(NamedTuple):
    fingerprint: str
    parts: list[ScanPart]
    problems: list[tuple[str, str]]
    """The name and the error message of each unusable file."""


@dataclass
class _Stack:
    """The slices of one series and geometry."""

    first: Slice
    geometry: Geometry | None
    file_indices: dict[FileEntry, int] = field(default_factory=dict)
    locations: list[SliceLocation] = field(default_factory=list)

    def add_slice(self, image: Slice, file: FileEntry) -> None:
        file_index = self.file_indices.setdefault(file, len(self.file_indices))
        height_mm = self.geometry.get_height_mm(image.position_mm) if self.geometry else 0
        self.locations.append(SliceLocation(height_mm, file_index, image.frame))

    def build_part(self, directory: str) -> ScanPart:
        heights_mm = [location.height_mm for location in self.locations]
        part = _build_part(directory, list(self.file_indices), Series.from_slices(self.first, heights_mm))
        return part._replace(samples=tuple(self.locations[i] for i in select_sample_indices(heights_mm)))


def compute_fingerprint(value: Iterable[object]) -> str:
    """Hash nested lists of names and numbers. Stored ledgers contain the result, so the format is fixed."""
    packed = msgpack.packb(value, default=repr, unicode_errors="surrogateescape")
    return hashlib.sha256(packed).hexdigest()[:32]


def list_subdirectories(parent: Path) -> list[Path]:
    """Return them sorted, without hidden and system directories."""
    return [p for p in sorted(parent.iterdir()) if p.is_dir() and not p.name.startswith(SYSTEM_DIRECTORIES)]


def summarize_directory(root: Path, listing: Listing) -> DirectorySummary:
    """Read the DICOM headers in `listing`, and group its files into scans."""
    parts, problems, is_cacheable = [], [], True
    stacks: dict[object, list[_Stack]] = defaultdict(list)
    files_by_name = {file[0]: file for file in listing.files}
    for file in listing.files:
        name, path = file[0].lower(), root / listing.directory / file[0]
        if name.startswith("._") or name.endswith(".partial"):  # macOS metadata, and unfinished downloads
            continue
        if name.endswith(VOLUME_SUFFIXES):
            part = _build_part(listing.directory, [file], None)
            if data_file := files_by_name.get(raw_volumes.find_data_file(path)):
                part = part._replace(fingerprint=compute_fingerprint([part.fingerprint, data_file]))
            parts.append(part)
            continue
        try:
            slices = read_slices(path)
        except OSError as error:
            problems.append((file[0], describe_open_error(error)))
            is_cacheable = False  # a permission can be corrected without changing the file
            continue
        except Exception as error:  # pydicom raises many types
            problems.append((file[0], f"It is a damaged DICOM file ({error}). Copy or export it again."))
            continue
        if not slices and (problem := _describe_unsupported_file(name, size_bytes=file[1])):
            problems.append((file[0], problem))
        for image in slices:
            geometry, series_stacks = image.geometry, stacks[get_series_key(image)]
            stack = next((s for s in series_stacks if is_same_geometry(s.geometry, geometry)), None)
            if stack is None:
                series_stacks.append(stack := _Stack(image, geometry))
            stack.add_slice(image, file)
    parts += [stack.build_part(listing.directory) for group in stacks.values() for stack in group]
    return DirectorySummary(compute_fingerprint(listing.files) if is_cacheable else "", parts, problems)


def _describe_unsupported_file(name: str, size_bytes: int) -> str | None:
    if name.endswith(ARCHIVE_SUFFIXES):
        return "It is an archive inside a ZIP file, or of another kind. Unpack it, and move it elsewhere."
    if not size_bytes and name.endswith((".dcm", ".ima")):
        return "It is empty. Copy or export it again."
    if name.endswith(UNSUPPORTED_SUFFIXES):
        return "It is not DICOM, NIfTI, NRRD or MetaImage. Convert it to one of them."
    return None


def _build_part(directory: str, files: list[FileEntry], series: Series | None) -> ScanPart:
    names = zlib.compress(os.fsencode("/".join(name for name, _, _ in files)))
    fingerprint = compute_fingerprint([directory, files, series and series.geometry])
    return ScanPart(directory, names, fingerprint, series)
