"""Matching the lung mask files that a site supplies to its scans, by name.

p1.nii.gz or p1/     p1_mask.nii.gz                      one label file beside the scan
p1.nii.gz or p1/     p1_mask/lung_*_lobe_*.nii.gz        TotalSegmentator's directory beside the scan
p1/<one scan>        p1/mask.nii.gz, p1/segmentations/   either, in a directory that holds one scan
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from crossmix_client.data.directories import VOLUME_SUFFIXES
from crossmix_client.data.io.nifti import SUFFIXES
from crossmix_client.data.volume import MaskFiles, ScanRejection
from crossmix_common.core.rejections import RejectionReason

if TYPE_CHECKING:
    from crossmix_client.data.scan import Scan

MASK_NAMES = ("mask", "lungmask", "lung_mask", "segmentations")
LOBE_NAMES = (
    "lung_upper_lobe_left",
    "lung_lower_lobe_left",
    "lung_upper_lobe_right",
    "lung_middle_lobe_right",
    "lung_lower_lobe_right",
)
_MASK_NAME_PATTERN = re.compile(rf"(.+_)?({'|'.join(MASK_NAMES)})")
_STRUCTURE_PATTERN = re.compile(
    "(adrenal|aorta|atrial|autochthon|brachiocephalic|brain|clavicula|colon|common_carotid|costal|duodenum"
    "|esophagus|face|femur|gallbladder|gluteus|heart|hip|humerus|iliac|iliopsoas|inferior_vena|kidney|liver"
    "|lung|pancreas|portal_vein|prostate|pulmonary|rib|sacrum|scapula|skull|small_bowel|spinal_cord|spleen"
    "|sternum|stomach|subclavian|superior_vena|thyroid|trachea|urinary|vertebrae)(_.+)?"
)
"""The files that TotalSegmentator writes beside the lobes."""

_UNMATCHED_MESSAGE = (
    "It is named like a lung mask, but matches no single scan, or its scan already has a mask. "
    "Save it as NIfTI outside any archive, named after its scan "
    "(p1_mask.nii.gz for p1.nii.gz or for the directory p1), or rename or remove it."
)


def _strip_volume_suffix(name: str) -> str:
    return next((name[: -len(suffix)] for suffix in VOLUME_SUFFIXES if name.lower().endswith(suffix)), name)


def attach_mask_files(scans: list["Scan"], searched_path: Path) -> tuple[list["Scan"], list[ScanRejection]]:
    """Remove the mask files from `scans`, and set `mask_files` on the scans that they belong to.

    Args:
        scans: Everything found under `searched_path`, in which each NIfTI file counts as a scan.
        searched_path: If it is one scan, that scan's mask may lie beside it.

    Returns:
        The true scans, and a rejection for each mask that matches none of them.
    """
    nifti_paths = [scan.relative_path for scan in scans if scan.series is None]
    masks = _group_mask_files(nifti_paths)
    if not masks and len(scans) != 1:
        return scans, []
    root = scans[0].root
    scans = [scan for scan in scans if scan.series or scan.relative_path not in masks]
    locations = [PurePosixPath(scan.relative_path) for scan in scans]
    scan_counts = Counter(path for location in locations for path in (location, *location.parents))
    unmatched, matched_scans = {root / name: name for name in masks.values()}, []
    for scan, location in zip(scans, locations, strict=True):
        own_paths = [root / path for path in (location, *location.parents) if scan_counts[path] == 1]
        for candidate in _iter_candidates(own_paths, searched_path):
            if paths := _list_mask_files(candidate):
                unmatched.pop(candidate, None)
                scan = replace(scan, mask_files=_describe_files(paths))
                break
        matched_scans.append(scan)
    return matched_scans, [
        ScanRejection(
            os.fsencode(name or root.name).decode(errors="backslashreplace"),
            RejectionReason.INVALID_MASK,
            _UNMATCHED_MESSAGE,
        )
        for name in unmatched.values()
    ]


def _group_mask_files(nifti_paths: list[str]) -> dict[str, str]:
    """Map each mask file among `nifti_paths` to its mask: the file itself, or a directory of lobes."""
    split_paths = {path: posixpath.split(_strip_volume_suffix(path)) for path in nifti_paths}
    lobe_directories = {directory for directory, stem in split_paths.values() if stem in LOBE_NAMES}
    masks = {}
    for path, (directory, stem) in split_paths.items():
        if directory in lobe_directories and _STRUCTURE_PATTERN.fullmatch(stem):
            masks[path] = directory
        elif _MASK_NAME_PATTERN.fullmatch(stem):
            masks[path] = path
    return masks


def _iter_candidates(own_paths: list[Path], searched_path: Path) -> Iterator[Path]:
    """Yield the possible paths of a scan's mask, nearest first. `own_paths` hold that scan and no other."""
    for path in own_paths:
        absolute_path = Path(os.path.normpath(path))
        prefixes = [f"{absolute_path.parent / _strip_volume_suffix(absolute_path.name)}_"]
        if path.is_dir():
            # The siblings of a searched file were not listed, so other scans may be among them.
            if searched_path.is_file() and _has_other_scans(searched_path):
                return
            yield path
            prefixes.append(f"{path}/")
        for prefix in prefixes:
            yield from (Path(prefix + name + suffix) for name in MASK_NAMES for suffix in (*SUFFIXES, ""))


def _has_other_scans(scan_path: Path) -> bool:
    names = [path.name for path in scan_path.parent.iterdir() if path.name.lower().endswith(VOLUME_SUFFIXES)]
    return bool(set(names) - _group_mask_files(names).keys() - {scan_path.name})


def _list_mask_files(path: Path) -> list[Path]:
    """Return `path` if it is a NIfTI file, or the lobe files in it if it is a directory."""
    if path.is_dir():
        lobe_paths = (path / f"{name}{suffix}" for name in LOBE_NAMES for suffix in SUFFIXES)
        return [lobe_path for lobe_path in lobe_paths if lobe_path.is_file()]
    return [path] if path.name.endswith(SUFFIXES) and path.is_file() else []


def _describe_files(paths: list[Path]) -> MaskFiles:
    statuses = [path.stat() for path in paths]
    return MaskFiles(tuple(paths), tuple((status.st_size, status.st_mtime_ns) for status in statuses))
