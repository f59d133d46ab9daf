"""The true tables of a folder's files, from CSV files or from the XML of ICDAR 2013."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.input_files import DOCUMENT_SUFFIXES, image_files
from servekit.common.tables import rows_of

Rows = list[list[str]]
Tables = dict[int, list[Rows]]  # by page, from 1

_TRUTH = re.compile(r"(.*?)(?:(?:\.page(\d+)\.table\d+)?\.csv|-str\.xml)", re.IGNORECASE)
_GUARD = re.compile(r"(^|;)'(?=\s*[=+\-@])")  # that `predict --csv` puts before a formula


def read_true_tables(folder: Path) -> dict[Path, Tables]:
    """For scan.pdf they are in scan.csv, scan.page1.table1.csv and so on, or scan-str.xml."""
    files = image_files(folder, DOCUMENT_SUFFIXES | {".csv", ".xml"})
    inputs = [each for each in files if each.suffix.lower() in DOCUMENT_SUFFIXES]
    by_stem = {str(name).lower(): each for each in inputs for name in (each.with_suffix(""), each)}
    truths: defaultdict[Path, Tables] = defaultdict(dict)
    for file in files:
        if (name := _TRUTH.fullmatch(str(file))) and (owner := by_stem.get(name[1].lower())):
            is_xml = file.suffix.lower() == ".xml"
            for page, rows in _from_xml(file) if is_xml else [(int(name[2] or 1), _from_csv(file))]:
                truths[owner].setdefault(page, []).append(rows)
    return dict(truths)


def _from_csv(path: Path) -> Rows:
    """The separator is the one that gives the most rows the same length."""
    text = re.sub(r"\Asep=.\n", "", read_text(path))

    def evenness(rows: Rows) -> tuple[int, int]:
        lengths = [len(row) for row in rows if len(row) > 1]
        return max(((lengths.count(each), each) for each in lengths), default=(0, 0))

    rows = max(([row.cells for row in rows_of(text, each)] for each in "\t;,"), key=evenness)
    return [[_GUARD.sub(r"\1", cell) for cell in row] for row in rows]


def _from_xml(path: Path) -> Iterator[tuple[int, Rows]]:
    try:
        for region in ElementTree.parse(path).iter("region"):
            cells = {
                (int(e.attrib["start-row"]), int(e.attrib["start-col"])): e.findtext("content", "")
                for e in region.iter("cell")
            }
            rows, columns = (sorted({place[axis] for place in cells}) for axis in (0, 1))
            yield (
                int(region.attrib["page"]),
                [[cells.get((r, c), "") for c in columns] for r in rows],
            )
    except (ElementTree.ParseError, KeyError, ValueError) as error:
        raise UserError(f"{path} is not a structure file of ICDAR 2013: {error}.") from None
