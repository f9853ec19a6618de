"""A script that prints the filled rows of a workbook as JSON, under a memory limit.

The spreadsheet library allocates the whole rectangle that a sheet's cells span, and aborts the process if it
cannot. A few stray cells can span gigabytes, so it runs in a process of its own.
"""

import contextlib
import json
import resource
import sys

from python_calamine import CalamineError, CalamineWorkbook

MAX_MEMORY_BYTES = 256 << 20
MAX_CELLS = 2_000_000
"""Over all sheets, from A1 to each sheet's last filled row and column."""


def format_cell(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def main() -> None:
    """Read the workbook on standard input, and print one line for each sheet: its numbered rows."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS does not support this limit
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    workbook, cell_count = CalamineWorkbook.from_filelike(sys.stdin.buffer), 0
    for name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if sheet.end is None:
            continue
        cell_count += (sheet.end[0] + 1) * (sheet.end[1] + 1)
        if cell_count > MAX_CELLS:
            raise MemoryError
        rows = ([format_cell(cell) for cell in row] for row in sheet.iter_rows())
        print(json.dumps([(line, cells) for line, cells in enumerate(rows, start=1) if any(cells)]))


if __name__ == "__main__":
    try:
        main()
    except CalamineError as error:
        print(json.dumps(str(error)))
