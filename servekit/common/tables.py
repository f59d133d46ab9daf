"""A user's table as rows of cells, as spreadsheets save it and as people type it."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def has_comment_mark(self) -> bool:
        return self.cells[0].startswith("#")

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def rows_of(text: str, separator: str) -> Iterator[Row]:
    """Every row that is not blank."""
    lines, start = text.split("\n"), 0
    while start < len(lines):
        cells, length = _row_at(lines, start, separator)
        if "".join(cells).strip():
            yield Row(start + 1, [cell.strip() for cell in cells])
        start += length


def _row_at(lines: list[str], start: int, separator: str) -> tuple[list[str], int]:
    """A row's cells and its number of lines. A stray quote never swallows the rows below it."""
    rest = (lines[number] + "\n" for number in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
        # A cell may hold a line break. With a separator too, it has taken in another row.
        if not any("\n" in cell and separator in cell for cell in cells):
            return cells, reader.line_num
    except csv.Error:
        pass
    return [_unquoted(cell.strip()) for cell in lines[start].split(separator)], 1


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell
