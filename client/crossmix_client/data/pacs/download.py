"""Downloading the CT series of listed studies from a PACS into a data directory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from crossmix_client.data.labels.table import Column, Row
from crossmix_client.data.pacs.client import STUDY_UID, PacsClient, PacsRequestError, RemoteSeries
from crossmix_client.data.pacs.search import SEARCH_KEYWORDS, find_ct_series, find_studies
from crossmix_client.data.parallel import track_progress
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically

STAGING_DIRECTORY = ".unfinished"
"""Holds a study until it is complete. Hidden directories are not searched for scans."""


@dataclass
class DownloadSummary:
    study_uids: set[str] = field(default_factory=set)
    """The studies that are complete."""

    new_files: set[Path] = field(default_factory=set)
    existing_file_count: int = 0
    erased_row_count: int = 0
    problems: list[str] = field(default_factory=list)


def download_studies(
    pacs: PacsClient, rows: Sequence[Row], output_directory: Path, is_erased: Callable[[str], bool]
) -> DownloadSummary:
    """Write `output_directory`/<study UID>/<series UID>/<instance UID>.dcm, and keep existing files.

    Args:
        rows: The study list. A row that fails is reported in the summary, and does not stop the others.
        is_erased: Whether an identifier belongs to an erased patient, whose rows are skipped.
    """
    if not any(row.cells.keys() & SEARCH_KEYWORDS.keys() for row in rows):
        raise CrossmixError(
            f"The list names no study. Fill a column headed one of: {', '.join(SEARCH_KEYWORDS)}."
        )
    summary = DownloadSummary()
    for row in track_progress(rows, "Fetching studies", len(rows)):
        try:
            _download_row(pacs, row, output_directory, is_erased, summary)
        except PacsRequestError as error:
            summary.problems.append(f"Row {row.line}: {error}")
    return summary


def _download_row(
    pacs: PacsClient,
    row: Row,
    output_directory: Path,
    is_erased: Callable[[str], bool],
    summary: DownloadSummary,
) -> None:
    studies = [] if is_erased(row.cells.get(Column.PATIENT, "")) else find_studies(pacs, row)
    if not studies or any(is_erased(study[key]) for study in studies for key in ("PatientID", STUDY_UID)):
        summary.erased_row_count += 1
        return
    series_by_study = {
        study[STUDY_UID]: series_list
        for study in studies
        if (series_list := find_ct_series(pacs, study, row.cells.get(Column.SERIES)))
    }
    if not series_by_study:
        raise PacsRequestError("The PACS has no CT series for it. Check the row, or remove it.")
    for study_uid, series_list in series_by_study.items():
        for series in series_list:
            _download_series(pacs, series, output_directory, summary)
        if (staged := output_directory / STAGING_DIRECTORY / study_uid).exists():
            _move_tree(staged, output_directory / study_uid)
        summary.study_uids.add(study_uid)


def _download_series(
    pacs: PacsClient, series: RemoteSeries, output_directory: Path, summary: DownloadSummary
) -> None:
    relative_path = Path(series.study_uid, series.series_uid)
    final, staged = output_directory / relative_path, output_directory / STAGING_DIRECTORY / relative_path

    def list_stored_uids() -> set[str]:
        return {path.stem for directory in (final, staged) for path in directory.glob("*.dcm")}

    def write_instance(instance_uid: str, content: bytes) -> None:
        write_atomically(path := staged / f"{instance_uid}.dcm", content, mode=0o640)
        summary.new_files.add(path)

    stored_uids = list_stored_uids()
    if series.study_uid not in summary.study_uids:
        summary.existing_file_count += len(stored_uids)
    pacs.retrieve_series(series, stored_uids, write_instance)
    if (stored_count := len(list_stored_uids())) < (series.instance_count or 1):
        raise PacsRequestError(
            f"The PACS delivered {stored_count:,} of the {series.instance_count or 'unreported number of'} "
            f"instances of series {series.series_uid}. Raise its limit on results, or check its storage."
        )


def _move_tree(source: Path, target: Path) -> None:
    """Rename whole directories where possible, so that no reader sees a partial series."""
    if not target.is_dir():
        source.replace(target)
        return
    for child in source.iterdir():
        _move_tree(child, target / child.name)
    source.rmdir()
