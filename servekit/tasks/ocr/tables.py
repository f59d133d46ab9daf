"""Writes an OCR reply's tables as CSV files that a spreadsheet can open safely."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from servekit.runtime.types import Json

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are full-width
_SIGNED_NUMBER = re.compile(r"[+-]\d[\d.,]*%?|-+")


def tables_as_csv(reply: Json, numbers: Sequence[int]) -> Iterator[tuple[str, bytes]]:
    """Each table's file, and the end of its name. `numbers` are those of the reply's pages."""
    for page, number in zip(reply["pages"], numbers, strict=True):
        for count, table in enumerate(page.get("tables", ()), 1):
            rows = ([_as_text(cell) for cell in row] for row in table["rows"])
            csv.writer(text := io.StringIO()).writerows(rows)
            yield f".page{number}.table{count}.csv", text.getvalue().encode("utf-8-sig")


def _as_text(cell: str) -> str:
    if _SIGNED_NUMBER.fullmatch(cell):
        return cell
    parts = cell.split(";")  # in some languages, a spreadsheet starts a cell at each of these
    return ";".join(f"'{each}" if _FORMULA.match(each) else each for each in parts)
