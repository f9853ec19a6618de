"""Text tables."""

from collections.abc import Iterable, Sequence

UNWRAPPED_WIDTH = 1000
"""The width in characters of a table that is not printed to a terminal."""


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in header), box=None)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, width=None if Console().is_terminal else UNWRAPPED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def format_counts(counts: Iterable[tuple[str, int]]) -> str:
    """Format pairs of a name and a count as `30 covid, 25 normal`."""
    return ", ".join(f"{count:,} {name}" for name, count in counts)
