"""Assigning a class and a patient to each scan, from a label table or from its top-level directory."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from crossmix_client.data.formatting import format_count, format_list
from crossmix_client.data.io.archives import is_archived
from crossmix_client.data.labels.mapping import read_label_map
from crossmix_client.data.labels.matching import AmbiguousCellError, Matcher
from crossmix_client.data.labels.rounding import ROUNDING_HINT, find_rounded_identifiers
from crossmix_client.data.labels.table import Column, Row, find_table, read_table
from crossmix_client.data.metadata import get_expected_form
from crossmix_client.data.scan import PLACEHOLDER_IDS, Scan
from crossmix_client.data.volume import ScanRejection
from crossmix_common.config.labels import LABEL_MAP_FILE, normalize_name
from crossmix_common.core.rejections import RejectionReason

BLANKS = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null", "tbd"}
_NO_PATIENT = BLANKS | PLACEHOLDER_IDS - {"0"}
"""Cells of the patient column that name nobody. A table may number its patients from 0."""

_CLASS_NAME = re.compile(r"[^\x00-\x1f\x7f/\\]{1,64}")
_LAYOUT_HINT = "Lay the data out as CLASS/SCAN, with a directory or file for each scan, or add a labels.csv."


@dataclass(frozen=True)
class Labelled:
    scan: Scan
    label: str
    patient: str
    attributes: Mapping[str, str] = field(default_factory=dict)
    """The optional columns of its table rows."""


@dataclass(frozen=True)
class Labelling:
    labelled: list[Labelled] = field(default_factory=list)
    refused: list[tuple[Scan, ScanRejection]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """About table rows that are unmatched, ambiguous, repeated or malformed."""

    label_map: Mapping[str, str] = field(default_factory=dict)
    """The site's own class for each mapped label."""

    def add_scan(
        self, scan: Scan, sources: dict[str, str], patient: str, attributes: Mapping[str, str]
    ) -> None:
        """Add the scan, or reject it unless `sources` (the origin of each label) has one valid label."""
        sources = {self.label_map.get(label, label): source for label, source in sources.items()}
        label = next(iter(sources))
        if len(sources) > 1:
            origins = " and ".join(f"'{label}' by {source}" for label, source in sources.items())
            self.reject_scan(
                scan, RejectionReason.CONFLICTING_LABELS, f"It is labelled {origins}. Remove the wrong one."
            )
        elif not label:
            self.reject_scan(scan, RejectionReason.NO_LABEL, f"{LABEL_MAP_FILE} excludes its label.")
        elif not _CLASS_NAME.fullmatch(label):
            hint = "Use up to 64 characters, without slashes."
            self.reject_scan(
                scan, RejectionReason.NO_LABEL, f"Its label from {sources[label]} cannot name a class. {hint}"
            )
        else:
            self.labelled.append(Labelled(scan, label, patient, attributes))

    def reject_scan(self, scan: Scan, reason: RejectionReason, message: str) -> None:
        self.refused.append((scan, ScanRejection(scan.name, reason, message)))


def label_scans(data: Path, scans: list[Scan]) -> Labelling:
    """Label `scans` from the table in `data`, or from their directories if there is none."""
    table = find_table(data)
    result = Labelling(label_map=read_label_map(data))
    return _label_from_table(table, scans, result) if table else _label_from_directories(data, scans, result)


def _label_from_directories(data: Path, scans: list[Scan], result: Labelling) -> Labelling:
    find_class_table = functools.cache(lambda directory: find_table(data / directory))
    for scan in scans:
        paths = [*(part.directory for member in scan.study for part in member.parts), *scan.aliases]
        directories = sorted({path.partition("/")[0] for path in paths} - {""})
        series = scan.series
        # A directory named after its scan is no class: its name would identify the patient.
        identifiers = (scan.name, series.patient_id, series.accession, series.study_uid) if series else ()
        if not directories or any(name in identifiers or is_archived(name) for name in directories):
            result.reject_scan(scan, RejectionReason.NO_LABEL, f"It has no class. {_LAYOUT_HINT}")
        elif class_table := find_class_table(directories[0]):
            result.reject_scan(
                scan,
                RejectionReason.NO_LABEL,
                f"Its labels are in {class_table}. Give that directory as the data.",
            )
        else:
            result.add_scan(
                scan,
                {normalize_name(directory): f"the directory {directory}" for directory in directories},
                scan.patient,
                {},
            )
    return result


def _label_from_table(table: Path, scans: list[Scan], result: Labelling) -> Labelling:
    rows = read_table(table)
    all_series = [series for scan in scans for series in scan.study]
    study_indices = [study_index for study_index, scan in enumerate(scans) for _ in scan.study]
    matcher = Matcher(all_series, [row.key[1] for row in rows if row.key])
    rounded_ids = {
        column: find_rounded_identifiers([row.cells[column] for row in rows if column in row.cells])
        for column in Column
    }
    rows_by_series: dict[int, list[Row]] = defaultdict(list)
    first_lines: dict[object, int] = {}
    for row in rows:
        location, label = f"Row {row.line} of {table.name}", normalize_name(row.cells.get(Column.LABEL, ""))
        if row.key is None:
            result.warnings.append(f"{location} has a label and names no scan. Fill it in or remove it.")
            continue
        column, cell = row.key
        try:
            matches = matcher.find_scans(column, cell)
        except AmbiguousCellError as meanings:
            result.warnings.append(f"{location}: '{cell}' could be {meanings}. Give the path or series UID.")
            continue
        if not matches and cell in rounded_ids[column]:
            result.warnings.append(f"{location}: a spreadsheet has rounded '{cell}'. {ROUNDING_HINT}")
        elif not matches:
            result.warnings.append(f"{location}: no scan matches '{cell}'. Correct it, or add the scan.")
        elif (first_line := first_lines.setdefault((frozenset(matches), label), row.line)) != row.line:
            result.warnings.append(f"{location} repeats row {first_line}, and counts once.")
        # A row that names a study labels its selected series. A row that names another series labels that.
        for index in {study_indices[index]: index for index in sorted(matches, reverse=True)}.values():
            rows_by_series[index] += [row] * (label not in BLANKS)

    labelled_studies = {study_indices[index] for index, scan_rows in rows_by_series.items() if scan_rows}
    for study_index, scan in enumerate(scans):
        if study_index not in labelled_studies:
            message = f"No row of {table.name} gives it a label. Add one, or move the scan elsewhere."
            result.reject_scan(scan, RejectionReason.NO_LABEL, message)
    for index, scan_rows in sorted(rows_by_series.items()):
        if scan_rows:
            _add_table_scan(result, all_series[index], scan_rows, table.name, rounded_ids[Column.PATIENT])
    result.warnings.extend(_iter_attribute_warnings(rows, table.name))
    return result


def _add_table_scan(
    result: Labelling, scan: Scan, rows: list[Row], table_name: str, rounded_patients: set[str]
) -> None:
    rows_by_patient = {
        normalize_name(cell): row
        for row in rows
        if normalize_name(cell := row.cells.get(Column.PATIENT, "")) not in _NO_PATIENT
    }
    # A row that matched the scan by its PatientID does not rename the patient.
    patient_rows = [
        row
        for row in rows_by_patient.values()
        if not (scan.series and row.key and row.key[0] is Column.PATIENT)
    ]
    if len(patient_rows) > 1:
        lines = f"Rows {patient_rows[0].line} and {patient_rows[1].line}"
        message = f"{lines} of {table_name} give it two patients. Correct one."
        result.reject_scan(scan, RejectionReason.CONFLICTING_LABELS, message)
        return
    patient = patient_rows[0].cells[Column.PATIENT] if patient_rows else scan.patient
    if patient in rounded_patients and patient != scan.patient:
        problem = f"Row {patient_rows[0].line} of {table_name}: a spreadsheet has rounded patient '{patient}'"
        if not scan.patient_id:
            result.reject_scan(scan, RejectionReason.NO_LABEL, f"{problem}. {ROUNDING_HINT}")
            return
        result.warnings.append(f"{problem}, so the scan's PatientID is used. {ROUNDING_HINT}")
        patient = scan.patient_id
    sources = {normalize_name(row.cells[Column.LABEL]): f"row {row.line} of {table_name}" for row in rows}
    attributes = {name: text for row in rows for name, text in row.attributes.items() if not _is_blank(text)}
    result.add_scan(scan, sources, patient, attributes)


def _is_blank(cell: str) -> bool:
    return normalize_name(cell) in BLANKS | {"unknown"}


def _iter_attribute_warnings(rows: list[Row], table_name: str) -> Iterator[str]:
    invalid_cells = defaultdict(list)
    for row in rows:
        for name, text in row.attributes.items():
            if not _is_blank(text) and (expected_form := get_expected_form(name, text)):
                invalid_cells[name, expected_form].append(f"'{text}' in row {row.line}")
    for (name, expected_form), cells in invalid_cells.items():
        yield (
            f"{table_name}: {name} is ignored in {format_count(len(cells), 'row')} ({format_list(cells)}). "
            f"Write it as {expected_form}."
        )
