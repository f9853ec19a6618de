"""Finding the scans that a cell of a table names."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from crossmix_client.data.labels.table import Column
from crossmix_client.data.scan import Scan

_PATH, _NAME = "path", "name"
_ANY = (_PATH, _NAME, Column.SERIES, Column.STUDY, Column.ACCESSION, Column.PATIENT)
_KINDS: dict[Column, tuple[str, ...]] = {
    Column.SCAN: _ANY,
    Column.ID: _ANY,
    Column.SERIES: (Column.SERIES, _NAME),
    Column.STUDY: (Column.STUDY, _NAME),
    Column.ACCESSION: (Column.ACCESSION, _NAME),
    Column.PATIENT: (Column.PATIENT, _PATH, _NAME),
}
"""What a column's cells are compared with. NIfTI files have no identifiers but their names."""

_SUFFIX = re.compile(r"\.(nii|nii\.gz|dcm|nrrd|nhdr|mha|mhd|zip)$", re.IGNORECASE)


class AmbiguousCellError(Exception):
    """A cell has several possible meanings, and the message lists some."""


class Matcher:
    def __init__(self, scans: Sequence[Scan], cells: Sequence[str]) -> None:
        self._root = f"/{scans[0].root.resolve().name}/" if scans else "/"
        self._cells = set(cells)
        # For each spelling of a key: the things that it could mean, and the scans of each.
        self._exact: dict[tuple[str, str], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._loose: dict[tuple[str, str], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for index, scan in enumerate(scans):
            for kind, key, meaning in _iter_keys(scan):
                self._exact[kind, key][meaning].add(index)
                if key not in self._cells:  # a key that another row matches exactly has no loose spellings
                    for spelling in {_fold_case(key), *_strip_zeros(key)}:
                        self._loose[kind, spelling][meaning].add(index)

    def find_scans(self, column: Column, cell: str) -> set[int]:
        """Return the indices of the matching scans.

        Letter case, and zeros that a spreadsheet dropped, matter only in a tie.
        """
        path = posixpath.normpath(cell.replace("\\", "/"))
        spellings = [cell, path, f"/{path}".rpartition(self._root)[2], re.sub(r"(?<=\d)\.0$", "", cell)]
        for index, fold in ((self._exact, str), (self._loose, _fold_case)):
            for spelling in spellings:
                found = [index[key] for kind in _KINDS[column] if (key := (kind, fold(spelling))) in index]
                if not found:
                    continue
                first = set().union(*found[0].values())
                # An accession number may equal another scan's PatientID or directory.
                others = [
                    meanings for meanings in found[1:] if first.isdisjoint(set().union(*meanings.values()))
                ]
                if len(found[0]) > 1 or (others and column is Column.ID):
                    raise AmbiguousCellError(" or ".join([meaning for each in found for meaning in each][:3]))
                return first
        return set()


def _iter_keys(scan: Scan) -> Iterator[tuple[str, str, str]]:
    yield _PATH, scan.name, scan.name
    locations = {scan.relative_path, *(part.directory for part in scan.parts)}
    for path in {
        p for location in locations for p in (PurePosixPath(location), *PurePosixPath(location).parents)
    }:
        for kind, key in ((_PATH, str(path)), (_NAME, path.name)) if path.name else ():
            yield kind, key, str(path)
            yield kind, _SUFFIX.sub("", key), str(path)
    for alias in scan.aliases:
        yield _PATH, alias, alias
        yield _PATH, _SUFFIX.sub("", alias), alias
        if (name := posixpath.basename(alias)) not in scan.relative_path.split("/"):
            yield _NAME, name, alias
    if series := scan.series:
        for column, key in (
            (Column.SERIES, series.uid),
            (Column.STUDY, series.study_uid),
            (Column.PATIENT, series.patient_id),
        ):
            yield column, key, f"{column} {key}"
        yield Column.ACCESSION, series.accession, f"accession {series.accession} of {series.patient_id}"


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _strip_zeros(key: str) -> list[str]:
    return [key.lstrip("0") or "0"] if key.isdecimal() else []
