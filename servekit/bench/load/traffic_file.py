"""A traffic file: a CSV with each model's rate and latency target, as spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from servekit.common.archive import NAME_PATTERN
from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.tables import rows_of
from servekit.runtime.messages import closest, quote

_COLUMNS = ("model", "rate", "p99_ms", "images")
_REQUIRED = {"model", "rate"}
_TOTALS = ("", "total", "totals", "grand_total", "sum")  # in place of a model's name
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.I)
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class Demand(NamedTuple):
    """One model's row."""

    model: str
    rate: float  # requests a second
    p99_ms: float | None = None
    images: Path | None = None


def read_traffic(path: Path) -> list[Demand]:
    table = _Table(path)
    demands: dict[str, Demand] = {}
    for line, cells in table.rows:
        if table.is_total(cells, demands.values()):
            continue
        try:
            demand = table.demand(cells)
            if demands.setdefault(demand.model, demand) is not demand:
                raise UserError(f"{demand.model} has an earlier row too. Give each model one row.")
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
    if not any(each.rate for each in demands.values()):
        raise UserError(f"{path} gives no model a rate above 0. Add a row such as resnet18,40.")
    return list(demands.values())


def format_traffic(demands: Iterable[Demand]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_COLUMNS)
    for each in demands:
        numbers = ("" if value is None else f"{value:.6g}" for value in (each.rate, each.p99_ms))
        writer.writerow([each.model, *numbers, each.images or ""])
    return text.getvalue()


class _Table:
    def __init__(self, path: Path) -> None:
        self._folder, text = path.parent, read_text(path)
        for separator in _SEPARATORS:
            rows = [row for row in rows_of(text, separator) if not row.has_comment_mark]
            headers = [[_column(cell) for cell in cells] for _, cells in rows]
            at = next((n for n, names in enumerate(headers) if _REQUIRED.issubset(names)), None)
            if at is not None:
                break
        else:
            raise UserError(f"{path} has no header. Start it with the line {','.join(_COLUMNS)}")
        self._columns = headers[at]
        _check_header(f"{path}, line {rows[at].line}", self._columns)
        below = zip(rows[at + 1 :], headers[at + 1 :], strict=True)
        self.rows = [row for row, names in below if names != self._columns]
        # A spreadsheet that writes semicolons or decimal commas puts a point between thousands.
        cells = (cell for _, row in self.rows for cell in row)
        self._may_group_by_points = separator == ";" or any(
            "," in cell and _NUMBER.fullmatch(cell) for cell in cells
        )

    def is_total(self, cells: Sequence[str], above: Iterable[Demand]) -> bool:
        """Whether a spreadsheet has summed the rates above in this row, perhaps rounded."""
        row = dict(zip(self._columns, cells, strict=False))
        rate = row.get("rate", "")
        if _column(row.get("model", "")) not in _TOTALS or not _NUMBER.fullmatch(rate):
            return False
        rates = (each.rate for each in above)
        return math.isclose(float(rate.replace(",", ".")), sum(rates), rel_tol=0.02)

    def demand(self, cells: Sequence[str]) -> Demand:
        if any(cells[len(self._columns) :]):
            raise UserError("there are more cells than columns. Write decimals with a point.")
        row = dict(zip(self._columns, cells, strict=False))
        if not re.fullmatch(NAME_PATTERN, model := row.get("model", "")):
            raise UserError(f"{quote(model)} is not a model's name.")
        limit = self._number("p99_ms", row["p99_ms"]) if row.get("p99_ms") else None
        if limit == 0:
            raise UserError("p99_ms can't be 0. For no target, leave the cell empty.")
        images = self._images(row["images"]) if row.get("images") else None
        return Demand(model, self._number("rate", row.get("rate", "")), limit, images)

    def _number(self, column: str, cell: str) -> float:
        if _MAY_BE_THOUSANDS.fullmatch(cell) and ("," in cell or self._may_group_by_points):
            raise UserError(
                f"{column} {cell} may have decimals or thousands. Write {cell}0 for the first, or "
                f"{re.sub('[.,]', '', cell)} for the second."
            )
        if _NUMBER.fullmatch(cell) and math.isfinite(value := float(cell.replace(",", "."))):
            return value
        raise UserError(
            f"{column} can't be {quote(cell)}. Write a plain number from 0, such as 2.5 or 8000."
        )

    def _images(self, cell: str) -> Path:
        path = self._folder / Path(cell).expanduser()
        if not path.exists():
            raise UserError(f"there is no {path}. `images` counts from the traffic file's folder.")
        return path


def _column(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))


def _check_header(place: str, columns: Sequence[str]) -> None:
    """Other columns are left alone, unless one looks like a misspelt target or image folder."""
    for name in columns:
        if name in _COLUMNS and columns.count(name) > 1:
            raise UserError(f"{place}: there are two columns named {name}. Remove one.")
        if name not in _COLUMNS and (meant := closest(name, set(_COLUMNS) - set(columns))):
            raise UserError(f"{place}: there is no column {quote(name)}. Did you mean {meant!r}?")
