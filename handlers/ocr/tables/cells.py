"""A table's cell, while it is put together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

from .bounds import Bounds
from .phrases import Phrase


@dataclass(eq=False)
class Cell:
    lines: list[Phrase]  # from the top down
    first: int  # column
    last: int
    row: int = 0
    rows: int = 1  # that it spans

    @property
    def columns(self) -> range:
        return range(self.first, self.last + 1)

    @property
    def bounds(self) -> Bounds:
        return Bounds.around(self.lines)

    @property
    def phrase(self) -> Phrase:
        return reduce(Phrase.followed_by, self.lines)

    def overlaps(self, other: "Cell") -> bool:
        return self.first <= other.last and other.first <= self.last

    def absorb(self, other: "Cell") -> None:
        self.lines += other.lines
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)


Row = list[Cell]


def laid_out(
    cells: Sequence[Cell], height: int, width: int
) -> tuple[list[list[str]], list[dict[str, int]]]:
    """Return the rows' texts and the spans. A span stops short of any other cell."""
    texts, spans = [[""] * width for _ in range(height)], []
    taken = {(each.row, each.first) for each in cells}
    for cell in sorted(cells, key=lambda each: (each.row, each.first)):
        row, first, earlier = cell.row, cell.first, texts[cell.row][cell.first]
        texts[row][first] = f"{earlier} {cell.phrase.text}".strip()
        end = next((x for x in cell.columns[1:] if (row, x) in taken), cell.last + 1)
        below = range(row + 1, row + cell.rows)
        foot = next(
            (y for y in below if any((y, x) in taken for x in range(first, end))), below.stop
        )
        if not earlier and (foot - row) * (end - first) > 1:
            taken.update(product(range(row, foot), range(first, end)))
            spans.append({"row": row, "column": first, "rows": foot - row, "columns": end - first})
    return texts, spans
