"""How well the tables that were found match the true ones."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from servekit.common.intervals import Interval, proportion
from servekit.tasks.ocr.true_tables import Rows, Tables
from servekit.tasks.ocr.word_f1 import WordCounts, word_f1


class TableCounts(NamedTuple):
    """For one file."""

    pairs: WordCounts  # of neighbouring cells, on the pages that have a table
    whole: int  # tables that are wholly right
    tables: int
    false: int  # tables on the pages that have none
    other_pages: int


def count_tables(found: Mapping[int, Sequence[Rows]], truth: Tables) -> TableCounts:
    """`found` has every page of the file that was read."""
    right = read = true = whole = 0
    for page, tables in truth.items():
        ours, theirs = _neighbours(own := found.get(page, ())), _neighbours(tables)
        right, read, true = (
            right + (ours & theirs).total(),
            read + ours.total(),
            true + theirs.total(),
        )
        whole += (Counter(map(_filled, own)) & Counter(map(_filled, tables))).total()
    others = [own for page, own in found.items() if page not in truth]
    count = sum(map(len, truth.values()))
    return TableCounts(
        WordCounts(right, read, true), whole, count, sum(map(len, others)), len(others)
    )


def table_scores(files: Sequence[TableCounts]) -> dict[str, Interval]:
    whole, tables = sum(each.whole for each in files), sum(each.tables for each in files)
    return {
        "tables' adjacency F1": word_f1([each.pairs for each in files]),
        "share of tables wholly right": proportion(whole, tables),
    }


def _neighbours(tables: Iterable[Rows]) -> Counter[tuple[bool, str, str]]:
    """Each filled cell with the next filled cell to its right, and with the next below it."""
    return Counter(
        (is_down, *pair)
        for rows in tables
        for is_down, lines in ((False, rows), (True, zip_longest(*rows, fillvalue="")))
        for line in _filled(lines)
        for pair in pairwise(line)
    )


def _filled(rows: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
    squeezed = (("".join(unicodedata.normalize("NFKC", e).split()) for e in row) for row in rows)
    return tuple(filter(None, (tuple(filter(None, row)) for row in squeezed)))
