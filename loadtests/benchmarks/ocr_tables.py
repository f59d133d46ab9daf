"""Count the cells of drawn tables that OCR puts in the right place, and its tables in prose.

python -m loadtests.benchmarks.ocr_tables [--pages 40] [--seed 1000]
"""

import argparse
from difflib import SequenceMatcher

from loadtests.benchmarks.ocr_readers import encode, read_with_servekit
from loadtests.benchmarks.table_pages import prose_page, table_page
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project


def is_same_cell(found: str, truth: str) -> bool:
    """A misread letter is the recogniser's fault, and leaves the cell in its place."""
    return SequenceMatcher(None, found, truth).ratio() >= 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.pages)
    total = placed = exact = 0
    with LoadedArchive(Project().archive_path("ocr"), on_cpu=True) as model:
        for seed in seeds:
            page = table_page(seed)
            (read,) = read_with_servekit(model, encode(page.image), tables=True)["pages"]
            tables: list[list[list[str]]] = [table["rows"] for table in read["tables"]]
            rows = max(tables, key=len) if tables else []
            pairs = [
                pair
                for found, truth in zip(rows, page.rows, strict=False)
                for pair in zip(found, truth, strict=False)
            ]
            cells, right = sum(map(len, page.rows)), sum(is_same_cell(*each) for each in pairs)
            total, placed = total + cells, placed + right
            exact += sum(found == truth for found, truth in pairs)
            if right < cells or len(read["tables"]) != 1:
                print(f"seed {seed} ({page.description}): {right} of {cells} cells")
        print(f"{total} cells: {placed / total:.1%} in place, {exact / total:.1%} also exact")
        prose = [read_with_servekit(model, encode(prose_page(n)), tables=True) for n in seeds[::4]]
    found = sum(len(each["pages"][0]["tables"]) for each in prose)
    print(f"{found} tables in {len(prose)} pages of two-column prose")


if __name__ == "__main__":
    main()
