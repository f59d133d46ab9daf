"""Score the ocr archive's tables, and Camelot's and pdfplumber's, with one scorer.

    python -m loadtests.benchmarks.real_tables DIR

DIR holds PDFs and their true tables, as for `servekit evaluate ocr`.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loadtests.benchmarks.ocr_readers import read_with_servekit
from loadtests.study.environments import python_with
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project
from servekit.tasks.ocr.evaluation import tables_in
from servekit.tasks.ocr.table_scores import TableCounts, count_tables, table_scores
from servekit.tasks.ocr.true_tables import read_true_tables

RIVALS = (
    "camelot lattice",
    "camelot stream",
    "camelot hybrid",
    "pdfplumber lines",
    "pdfplumber text",
)


def report(name: str, files: Sequence[TableCounts]) -> None:
    f1 = next(iter(table_scores(files).values())).describe(".3f")
    _, *columns = zip(*files, strict=True)
    whole, tables, false, pages = map(sum, columns)
    print(f"{name}: F1 {f1}, {whole} of {tables} whole, {false} false on {pages} pages", flush=True)


def as_tables(pages: dict[str, Any]) -> dict[int, list[list[list[str]]]]:
    return {
        int(page): [[[cell or "" for cell in row] for row in rows] for rows in tables]
        for page, tables in pages.items()
    }


def main(folder: Path) -> None:
    truths, project = read_true_tables(folder), Project()
    python = python_with(["camelot-py", "pdfplumber"], project.state / "table-rivals")
    for way in RIVALS:
        command = [str(python), "-m", "loadtests.benchmarks.table_rivals", way, *map(str, truths)]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        report(way, list(map(count_tables, map(as_tables, json.loads(printed)), truths.values())))
    with LoadedArchive(project.archive_path("ocr"), on_cpu=True) as model:
        for layer in ("auto", "ignore"):
            files = []
            for path, truth in truths.items():
                reply = read_with_servekit(model, path.read_bytes(), tables=True, text_layer=layer)
                files.append(count_tables(tables_in(reply), truth))
            report(f"servekit, text_layer={layer}", files)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
