"""Formatting counts, lists and untrusted text for a terminal."""

from collections.abc import Sequence

MAX_LISTED_ITEMS = 3


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_list(items: Sequence[str]) -> str:
    """Join the first few items, and count the others."""
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return ", ".join(items[:MAX_LISTED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def escape_unprintable(text: str) -> str:
    """Escape control characters, since names and descriptions come from files."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
