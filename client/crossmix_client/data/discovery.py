"""Finding the scans in a directory: each volume file, and one series of each DICOM study."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from crossmix_client.data.directories import (
    DirectorySummary,
    ScanPart,
    compute_fingerprint,
    summarize_directory,
)
from crossmix_client.data.io.archives import is_archived
from crossmix_client.data.io.dicom.lung_profile import LungProfile
from crossmix_client.data.io.dicom.series import Series, is_same_geometry
from crossmix_client.data.parallel import track_progress
from crossmix_client.data.preprocessing.mask_files import attach_mask_files
from crossmix_client.data.scan import Scan
from crossmix_client.data.series_fragments import join_fragments
from crossmix_client.data.series_selection import select_series
from crossmix_client.data.volume import ScanRejection
from crossmix_client.data.walking import Listing, describe_file, expand_archives, walk_directories
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.rejections import RejectionReason

MAX_LINKS_PER_DIRECTORY = 8

_FRAGMENT_MESSAGE = (
    "Its series is in pieces: the series UID, pixel size or matrix changes from slice to slice. "
    "Export one uniform axial series, and have any anonymizer keep its slices under one UID."
)


@dataclass(frozen=True)
class DiscoveryResult:
    scans: list[Scan]
    refused: list[ScanRejection] = field(default_factory=list)


@dataclass
class DiscoveryIndex:
    """What a search has read, so that the next one reads only the files that have changed."""

    directories: dict[str, DirectorySummary] = field(default_factory=dict)
    profiles: dict[str, LungProfile] = field(default_factory=dict)
    """By scan fingerprint."""


def find_scans(path: Path, index: DiscoveryIndex | None = None) -> DiscoveryResult:
    """Find the scans in a file, a ZIP archive or a directory tree.

    Args:
        index: From an earlier search of the same path. It is updated in place.
    """
    if not path.exists():
        raise CrossmixError(f"{path} does not exist. Check the path, and that its disk is mounted.")
    index = index or DiscoveryIndex()
    root = path.absolute() if path.is_dir() else path.absolute().parent
    parts, refused, links = _read_directories(path, root, index)
    scans = [_build_scan(root, [part]) for part in parts if part.series is None]
    fingerprints: set[str] = set()
    for study in _group_studies(root, join_fragments(parts)):
        if not (volumes := [scan for scan in study if scan.series and scan.series.is_volume]):
            refused.append(_reject_study(study))
            continue
        fingerprints.update(scan.fingerprint for scan in volumes)
        scan = select_series(volumes, index.profiles)
        if defect := _find_defect(scan):
            refused.append(ScanRejection(_get_study_name(scan.study), RejectionReason.GEOMETRY, defect))
        else:
            scans.append(scan)
    index.profiles = {key: profile for key, profile in index.profiles.items() if key in fingerprints}
    scans, unmatched_masks = attach_mask_files(scans, path)
    if links:
        scans = [replace(scan, aliases=tuple(_iter_aliases(scan, links))) for scan in scans]
    scans = sorted(_disambiguate_names(scans), key=lambda scan: scan.name)
    return DiscoveryResult(scans, refused + unmatched_masks)


def _read_directories(
    path: Path, root: Path, index: DiscoveryIndex
) -> tuple[list[ScanPart], list[ScanRejection], dict[str, list[str]]]:
    """Return the parts of scans, the unreadable files, and the links that label a directory, by target."""
    if path.is_dir():
        listings = walk_directories(root)
    else:
        listings = expand_archives(root, Listing("", [describe_file(path.name, path.stat())], []))
    refused, visited, links = [], set(), defaultdict(list)
    for listing in track_progress(listings, "Finding scans"):
        if listing.link_target is not None:
            if _is_alias(listing.directory, listing.link_target, index):
                links[listing.link_target].append(listing.directory)
            continue
        summary = index.directories.get(listing.directory)
        if summary is None or summary.fingerprint != compute_fingerprint(listing.files):
            summary = index.directories[listing.directory] = summarize_directory(root, listing)
        visited.add(listing.directory)
        for name, message in listing.problems + summary.problems:
            scan_name = _format_name(root, posixpath.join(listing.directory, name))
            refused.append(ScanRejection(scan_name, RejectionReason.UNREADABLE, message))
    for directory in index.directories.keys() - visited:
        del index.directories[directory]
    directories = sorted(visited, key=lambda directory: directory.split("/"))
    return [part for directory in directories for part in index.directories[directory].parts], refused, links


def _is_alias(link: str, target: str, index: DiscoveryIndex) -> bool:
    """Whether a link files its target under a second name, as `normal/p1 -> covid/p1` does.

    The others are shortcuts: to a parent, to a top-level directory, or from inside a scan's directory.
    """
    if not target or link.startswith(f"{target}/"):
        return False
    if "/" not in link:
        return True
    parent = posixpath.dirname(link)
    return "/" in target and not ("/" in parent and index.directories[parent].parts)


def _iter_aliases(scan: Scan, links: dict[str, list[str]]) -> Iterator[str]:
    path = PurePosixPath(scan.relative_path)
    for target in (path, *path.parents):
        for link in links.get(str(target), [])[:MAX_LINKS_PER_DIRECTORY]:
            yield from dict.fromkeys([link, str(link / path.relative_to(target))])


def _format_name(root: Path, relative_path: str) -> str:
    return os.fsencode(relative_path.rstrip("/") or root.resolve().name).decode(errors="backslashreplace")


def _build_scan(root: Path, parts: list[ScanPart]) -> Scan:
    # An archive that was left beside its unpacked files adds nothing to them.
    unpacked = {part.series for part in parts if not is_archived(part.directory)}
    parts = [part for part in parts if not (is_archived(part.directory) and part.series in unpacked)]
    series_parts = [part.series for part in parts if part.series]
    scan = Scan("", root, tuple(parts), Series.from_parts(series_parts) if series_parts else None)
    return replace(scan, name=_format_name(root, scan.relative_path))


def _group_studies(root: Path, parts: list[ScanPart]) -> Iterator[list[Scan]]:
    """A series may be spread over directories. Where UIDs are blank, the directory replaces them."""
    studies: dict[object, dict[object, list[list[ScanPart]]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        if series := part.series:
            study = studies[series.patient_id, series.study_uid or series.uid or part.directory]
            groups = study[series.uid or part.directory, series.modality]
            for group in groups:
                if group[0].series and is_same_geometry(group[0].series.geometry, series.geometry):
                    group.append(part)
                    break
            else:
                groups.append([part])
    for study in studies.values():
        yield [_build_scan(root, group) for groups in study.values() for group in groups]


def _find_defect(scan: Scan) -> str:
    selected, *others = (member.series for member in scan.study if member.series)
    return selected.defect or (_FRAGMENT_MESSAGE if any(map(selected.is_continued_by, others)) else "")


def _get_study_name(study: list[Scan]) -> str:
    return posixpath.commonpath([scan.name for scan in study]) or study[0].name


def _reject_study(study: list[Scan]) -> ScanRejection:
    modalities = sorted({scan.series.modality or "unnamed" for scan in study if scan.series})
    if "CT" not in modalities:
        message = f"Its modality is {' and '.join(modalities)}, not CT. Export the patient's CT instead."
        return ScanRejection(_get_study_name(study), RejectionReason.NOT_CT, message)
    message = "It holds only localizers, screenshots or images without a position. Export the axial series."
    return ScanRejection(_get_study_name(study), RejectionReason.GEOMETRY, message)


def _disambiguate_names(scans: list[Scan]) -> list[Scan]:
    """Distinguish the scans that share a directory: by patient, and failing that by series UID."""
    for get_suffix in (lambda scan: scan.patient, lambda scan: scan.series.uid or scan.fingerprint):
        counts = Counter(scan.name for scan in scans)
        scans = [
            replace(scan, name=f"{scan.name} [{get_suffix(scan)}]")
            if counts[scan.name] > 1 and scan.series
            else scan
            for scan in scans
        ]
    return scans
