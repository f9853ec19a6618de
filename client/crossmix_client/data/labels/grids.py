"""Reading a text file or a workbook into rows of cells."""

import csv
import io
import json
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import charset_normalizer

from crossmix_client.data.labels import workbook_worker
from crossmix_common.core.errors import CrossmixError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_TABLE_BYTES = 1 << 26

Grid = Iterable[tuple[int, list[str]]]
"""Rows of cells, each with its row number from 1."""


def iter_grids(path: Path) -> Iterator[Grid]:
    """Yield each sheet of a workbook, or a text file split at each possible separator."""
    _check_size(path, path.stat().st_size)
    return _iter_sheets(path) if is_workbook(path) else _iter_csv_dialects(path)


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_TABLE_BYTES:
        raise CrossmixError(f"{path} holds over 64 MiB. Keep only the columns that name and label scans.")


def _iter_sheets(path: Path) -> Iterator[Grid]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as file:
        command = [sys.executable, "-P", workbook_worker.__file__]
        worker = subprocess.run(command, stdin=file, capture_output=True, check=False)
    if worker.returncode:
        raise CrossmixError(
            f"{path} is damaged, or its sheets span over {workbook_worker.MAX_CELLS:,} cells. Delete stray "
            "cells far below or to the right of the table, or save the table as CSV."
        )
    for sheet in map(json.loads, worker.stdout.splitlines()):
        if isinstance(sheet, str):
            raise CrossmixError(f"{path} cannot be read ({sheet}). Save it again as CSV or .xlsx.")
        yield sheet


def _iter_csv_dialects(path: Path) -> Iterator[Grid]:
    encodings = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1).best()
    if text is None:
        raise CrossmixError(f"{path} is not text. Save it again as CSV in UTF-8.")
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(str(text), newline=""), delimiter=separator, skipinitialspace=True)
        yield enumerate(reader, start=1)
