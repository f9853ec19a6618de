"""The report of `site check` on a data directory. None of it is sent anywhere."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from crossmix_client.data.cache import CONTACT_SHEET
from crossmix_client.data.contact_sheet import write_contact_sheet
from crossmix_client.data.dataset import Dataset, build_dataset
from crossmix_client.data.formatting import escape_unprintable, format_count
from crossmix_client.data.series_selection import describe_choice
from crossmix_client.data.volume import ScanRejection
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.schema import FrozenModel

MAX_LINES_PER_KIND = 5


class Count(FrozenModel):
    scans: int
    patients: int


class UsedScan(FrozenModel):
    name: str
    patient: str
    label: str
    series_uid: str | None
    choice: str | None
    """Which series of its study this is and why, if there were several."""


class Inventory(FrozenModel):
    scans: int
    patients: int
    classes: dict[str, Count]
    refused_by_reason: dict[str, int]
    refused_by_class: dict[str, int]
    forgotten: int
    scanners: dict[str, int]
    kernels: dict[str, int]
    thicknesses_mm: dict[str, int]
    used: list[UsedScan]
    refused: list[ScanRejection]
    warnings: list[str]
    free_disk_bytes: int
    contact_sheet: Path | None

    def format_lines(self) -> Iterator[str]:
        return map(escape_unprintable, self._iter_lines())

    def _iter_lines(self) -> Iterator[str]:
        yield f"Used: {format_count(self.scans, 'scan')} of {format_count(self.patients, 'patient')}"
        for label, count in self.classes.items():
            scans = format_count(count.scans, "scan")
            yield f"  {label}: {scans} of {format_count(count.patients, 'patient')}"
        yield f"Refused: {len(self.refused):,}"
        if self.refused:
            yield f"  by reason: {_format_counts(self.refused_by_reason)}"
            yield f"  by class: {_format_counts(self.refused_by_class)}"
        yield from _iter_first_lines((r.reason, f"{r.name}: {r.message}") for r in self.refused)
        if self.forgotten:
            yield f"Forgotten on request: {format_count(self.forgotten, 'scan')}"
        warnings = [(_get_warning_kind(warning), warning) for warning in self.warnings]
        choices = [("", f"{scan.name}: {scan.choice}") for scan in self.used if scan.choice]
        for heading, items in (("Warnings", warnings), ("Studies with several series", choices)):
            if items:
                yield f"{heading}: {len(items):,}"
                yield from _iter_first_lines(items)
        if self.scans:
            yield f"Scanners: {_format_counts(self.scanners)}"
            yield f"Kernels: {_format_counts(self.kernels)}"
            yield f"Slice thicknesses (mm): {_format_counts(self.thicknesses_mm)}"
            yield f"Contact sheet: {self.contact_sheet}"
        yield f"Free disk: {self.free_disk_bytes / 1e9:,.1f} GB"


def take_inventory(
    data: Path, cache: Path, preparation: PreprocessingConfig, *, forgotten: Collection[str] = ()
) -> Inventory:
    """Prepare every scan, as training would, and write the contact sheet."""
    dataset = build_dataset(data, cache, preparation, forgotten=forgotten)
    records = dataset.records
    metadata = [record.metadata for record in records]
    sheet = (cache / CONTACT_SHEET).absolute()
    sheet.unlink(missing_ok=True)
    if records:
        write_contact_sheet(dataset, sheet)
    patients = Counter(label for label, _ in {(record.label, record.patient) for record in records})
    return Inventory(
        scans=len(records),
        patients=len({record.patient for record in records}),
        classes={
            label: Count(scans=scans, patients=patients[label])
            for label, scans in _count_values(record.label for record in records).items()
        },
        refused_by_reason=_count_values(rejection.reason for rejection in dataset.refused),
        refused_by_class=_count_values(rejection.label or "no class" for rejection in dataset.refused),
        forgotten=dataset.forgotten,
        scanners=_count_values(record.scanner for record in records),
        kernels=_count_values(item.kernel for item in metadata),
        thicknesses_mm=_count_values(item.thickness_mm and f"{item.thickness_mm:g}" for item in metadata),
        used=list(_iter_used_scans(dataset)),
        refused=dataset.refused,
        warnings=dataset.warnings,
        free_disk_bytes=shutil.disk_usage(cache).free,
        contact_sheet=sheet if records else None,
    )


def _iter_used_scans(dataset: Dataset) -> Iterator[UsedScan]:
    for record, scan in zip(dataset.records, dataset.scans, strict=True):
        yield UsedScan(
            name=record.name,
            patient=record.patient,
            label=record.label,
            series_uid=scan.series.uid if scan.series else None,
            choice=describe_choice(scan),
        )


def _get_warning_kind(warning: str) -> str:
    """Warnings of one kind end with the same words: their remedy."""
    return " ".join(warning.split()[-3:])


def _iter_first_lines(items: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Given lines with their kinds, yield the first few of each kind and count the others."""
    lines_by_kind = defaultdict(list)
    for kind, line in items:
        lines_by_kind[kind].append(f"  {line}")
    for lines in lines_by_kind.values():
        yield from lines[:MAX_LINES_PER_KIND]
        if len(lines) > MAX_LINES_PER_KIND:
            yield f"  … and {len(lines) - MAX_LINES_PER_KIND:,} more of this kind. --json lists them all."


def _count_values(values: Iterable[object]) -> dict[str, int]:
    return dict(Counter(str(value or "unknown") for value in values).most_common())


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())
