"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def encode_csv(rows: Iterable[Sequence[str | float | None]]) -> bytes:
    """Encode `rows` as UTF-8. Text that a spreadsheet would evaluate gets an apostrophe as a prefix."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue().encode(errors="backslashreplace")
