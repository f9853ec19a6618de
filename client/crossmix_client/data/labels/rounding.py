"""Detecting long numeric identifiers that a spreadsheet has rounded."""

import re
from collections.abc import Sequence

_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?E\+\d\d", re.IGNORECASE)
_ROUNDINGS = ((12, 6), (16, 15))
"""The length from which a spreadsheet rounds a number, and the digits that it keeps: on export, on entry."""

ROUNDING_HINT = "Format the column as text, and enter the identifiers again from their source."


def find_rounded_identifiers(cells: Sequence[str]) -> set[str]:
    """Return the cells of one column that have lost digits, such as `1.23457E+11` and `123457000000`.

    Trailing zeros count only if all the column's long numbers have them, and some of these collide.
    """
    rounded = {cell for cell in cells if _SCIENTIFIC_NOTATION.fullmatch(cell)}
    for min_length, kept_digits in _ROUNDINGS:
        numbers = [cell for cell in cells if cell.isdecimal() and len(cell) >= min_length]
        if len(set(numbers)) < len(numbers) and all(_has_few_digits(n, kept_digits) for n in numbers):
            rounded.update(numbers)
    return rounded


def _has_few_digits(number: str, max_digits: int) -> bool:
    return len(number.rstrip("0")) <= max_digits
