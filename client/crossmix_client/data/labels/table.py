"""Reading a label table: finding its header row, and the meaning of each column."""

import csv
import itertools
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from crossmix_client.data.formatting import escape_unprintable
from crossmix_client.data.labels.grids import WORKBOOK_SUFFIXES, Grid, is_workbook, iter_grids
from crossmix_client.data.labels.mapping import read_map_file
from crossmix_common.config.labels import LABEL_MAP_FILE
from crossmix_common.core.errors import CrossmixError

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
MAX_TITLE_ROWS = 50
MAX_LISTED_HEADINGS = 30

Key = TypeVar("Key", bound=str)


class Column(StrEnum):
    """The columns that identify scans, from the most specific to the least, and then the label."""

    SERIES = "series_uid"
    SCAN = "scan"
    STUDY = "study_uid"
    ACCESSION = "accession"
    PATIENT = "patient"
    ID = "id"
    LABEL = "label"


HEADINGS = {
    Column.SERIES: "seriesuid seriesinstanceuid seriesid",
    Column.SCAN: "scan path filepath file filename folder directory scanid scanname scanpath image series",
    Column.STUDY: "studyuid studyinstanceuid",
    Column.ACCESSION: "accession accessionnumber accessionno accessionnr accessionid",
    Column.PATIENT: "patient patientid patientnumber patientno patid mrn subject subjectid",
    Column.ID: "id case caseid study studyid uid",
    Column.LABEL: "label labels class diagnosis category",
}
"""Normalized by `normalize_heading`. If a table has two headings of one column, the earlier one is used."""

ATTRIBUTE_HEADINGS = {
    "age": "age ageyears patientage",
    "sex": "sex patientsex gender",
    "study_date": "studydate scandate date",
    "vendor": "vendor manufacturer",
    "kernel": "kernel convolutionkernel",
    "thickness": "thickness thicknessmm slicethickness slicethicknessmm",
    "contrast": "contrast",
    "split": "split",
}
"""Optional columns that describe a scan."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[Column, str]
    """Only the filled cells."""

    attributes: dict[str, str] = field(default_factory=dict)
    """The filled cells of the columns in `ATTRIBUTE_HEADINGS`."""

    @property
    def key(self) -> tuple[Column, str] | None:
        """The most specific cell that identifies a scan."""
        return next(((c, self.cells[c]) for c in Column if c in self.cells and c is not Column.LABEL), None)


@dataclass(frozen=True)
class _Headings:
    columns: dict[Column, str]
    attributes: dict[str, str]
    mapped: dict[str, str]
    """As the site wrote them."""

    @classmethod
    def read(cls, directory: Path) -> "_Headings":
        mapped = read_map_file(directory).columns
        names = [*HEADINGS, *ATTRIBUTE_HEADINGS]
        if unknown := mapped.keys() - set(names):
            raise CrossmixError(
                f"{directory / LABEL_MAP_FILE} has the unknown key columns.{min(unknown)}. "
                f'Write COLUMN = "your heading", with one of: {", ".join(names)}.'
            )
        taken = {normalize_heading(heading) for heading in mapped.values()}

        def apply_mapping(defaults: Mapping[Key, str]) -> dict[Key, str]:
            return {
                key: normalize_heading(mapped[key])
                if key in mapped
                else " ".join(heading for heading in headings.split() if heading not in taken)
                for key, headings in defaults.items()
            }

        return cls(apply_mapping(HEADINGS), apply_mapping(ATTRIBUTE_HEADINGS), mapped)


def find_table(directory: Path) -> Path | None:
    """Return the label table at the top of `directory`, if there is one."""
    names = {f"labels{suffix}" for suffix in TABLE_SUFFIXES}
    tables = sorted(path for path in directory.iterdir() if path.name.lower() in names)
    if len(tables) > 1:
        raise CrossmixError(
            f"{directory} has both {tables[0].name} and {tables[1].name}. Keep only one of them."
        )
    return tables[0] if tables else None


def read_table(path: Path, *, labelled: bool = True) -> list[Row]:
    """Return the rows under the header, from every sheet that has one.

    A `[columns]` table in the mapping file beside `path` overrides the usual headings.

    Args:
        labelled: Whether the header must have a label column.
    """
    tables, rejected_headers, headings = [], [], _Headings.read(path.parent)
    try:
        for grid in iter_grids(path):
            rows = iter(grid)
            for _, cells in itertools.islice(rows, MAX_TITLE_ROWS):
                columns = _find_columns(cells, headings.columns).keys()
                if columns - {Column.LABEL} and (Column.LABEL in columns or not labelled):
                    tables.append(_parse_rows(path, cells, rows, headings))
                    break
                rejected_headers.append(cells)
    except (zipfile.BadZipFile, csv.Error) as error:
        raise CrossmixError(f"{path} cannot be read ({error}). Save it again as CSV or .xlsx.") from None
    if not tables:
        raise CrossmixError(_describe_missing_header(path, rejected_headers, headings.columns, labelled))
    if is_workbook(path):
        return list(itertools.chain(*tables))
    return max(tables, key=lambda rows: sum(len(row.cells) for row in rows))


def normalize_heading(heading: str) -> str:
    """Remove case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading).lower()


def _find_columns(header: list[str], known_headings: Mapping[Key, str]) -> dict[Key, int]:
    headings = [normalize_heading(cell) for cell in header]
    found = {
        key: [name for name in names.split() if name in headings] for key, names in known_headings.items()
    }
    return {key: headings.index(names[0]) for key, names in found.items() if names}


def _format_headings(header: list[str]) -> str:
    headings = [f"'{escape_unprintable(cell.strip()[:40])}'" for cell in header if cell.strip()]
    return ", ".join(headings[:MAX_LISTED_HEADINGS]) or "none"


def _describe_missing_header(
    path: Path, rows: list[list[str]], known: Mapping[Column, str], labelled: bool
) -> str:
    """List the headings of the row that most resembles a header, and name the column that it lacks."""
    header = max(
        rows, key=lambda cells: (len(_find_columns(cells, known)), sum(map(bool, cells))), default=[]
    )
    columns = _find_columns(header, known).keys()
    listed = _format_headings(header)
    keys = ", ".join(column for column in Column if column not in (Column.LABEL, Column.ID))
    if columns - {Column.LABEL}:
        return (
            f"{path} has no label column. Its headings are {listed}. Head the column of classes 'label', "
            f'or write label = "HEADING" under [columns] in {LABEL_MAP_FILE} beside it.'
        )
    if columns:
        return f"{path} has no column that names scans. Its headings are {listed}. Rename one to: {keys}."
    return (
        f"{path} has no header row with known headings. The cells of its first full row are {listed}. Give "
        f"it {'a column headed label, and ' * labelled}a column headed with one of: {keys}."
    )


def _parse_rows(path: Path, header: list[str], grid: Grid, known: _Headings) -> list[Row]:
    columns, attribute_columns = _find_columns(header, known.columns), _find_columns(header, known.attributes)
    headings = [normalize_heading(cell) for cell in header]
    for name, heading in known.mapped.items():
        if heading and normalize_heading(heading) not in headings:
            raise CrossmixError(
                f"{LABEL_MAP_FILE} sets columns.{name}={heading!r}, and {path} has no such heading. "
                f"Its headings are {_format_headings(header)}."
            )
    if repeated := [header[index] for index in columns.values() if headings.count(headings[index]) > 1]:
        raise CrossmixError(f"{path} has two columns headed '{repeated[0].strip()}'. Rename or remove one.")
    rows = []
    for line, cells in grid:
        filled = _select_filled_cells(cells, columns)
        if any("\n" in text for text in filled.values()) or any(map(str.strip, cells[len(header) :])):
            raise CrossmixError(
                f"Row {line} of {path} does not fit its header. Look for a stray quote or separator there."
            )
        if filled and cells != header:  # concatenated tables repeat their header
            rows.append(Row(line, filled, _select_filled_cells(cells, attribute_columns)))
    return rows


def _select_filled_cells(cells: list[str], columns: Mapping[Key, int]) -> dict[Key, str]:
    return {
        key: text
        for key, index in columns.items()
        if index < len(cells) and (text := cells[index].replace("\0", "").strip())
    }
