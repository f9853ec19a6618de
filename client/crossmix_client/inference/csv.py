"""Writing CSV files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from crossmix_common.core.csv import encode_csv
from crossmix_common.core.files import write_atomically


def write_csv(path: Path, rows: Iterable[Sequence[str | float]]) -> None:
    """Write `rows` atomically, in a form that is safe to open in a spreadsheet."""
    write_atomically(path, encode_csv(rows))
