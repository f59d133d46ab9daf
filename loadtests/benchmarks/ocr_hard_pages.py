"""Count the hard pages of each kind that the ocr archive reads wholly right.

python -m loadtests.benchmarks.ocr_hard_pages [--pages 20] [--seed 1000] [KIND...]
"""

import argparse
import re
from typing import Any

from loadtests.benchmarks.hard_pages import KINDS, HardPage, hard_page
from loadtests.benchmarks.ocr_readers import read_with_servekit
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project

OPTIONS = {"tables": True, "words": True}
_LOW_SCORE = 0.6


def faults(page: HardPage, reply: Any) -> list[str]:
    """Spaces within a cell don't count, nor a zero for an O in a word whose score is low."""
    (read,) = reply["pages"]
    if page.rows is not None:
        found = [[["".join(e.split()) for e in row] for row in t["rows"]] for t in read["tables"]]
        truth = [["".join(cell.split()) for cell in row] for row in page.rows]
        if len(found) != 1 or len(found[0]) != len(truth):
            return [f"{found} for {truth}"]
        return [f"{a} for {b}" for a, b in zip(found[0], truth, strict=True) if a != b]
    words = [word for line in read["lines"] for word in line["words"]]
    patterns = [
        re.sub("[0O]", "[0O]", re.escape(e["text"]))
        if e["score"] < _LOW_SCORE
        else re.escape(e["text"])
        for e in words
    ]
    is_right = re.fullmatch(r"\s+".join(patterns), page.text or "")
    return [] if is_right else [f"{reply['text']!r} for {page.text!r}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--pages", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1000)
    given = parser.parse_args()
    with LoadedArchive(Project().archive_path("ocr"), on_cpu=True) as model:
        for kind in given.kinds:
            right = {"ignore": 0, "auto": 0}
            for seed in range(given.seed, given.seed + given.pages):
                page = hard_page(kind, seed)
                for layer in right:
                    reply = read_with_servekit(model, page.pdf, text_layer=layer, **OPTIONS)
                    right[layer] += not (found := faults(page, reply))
                    for each in found:
                        print(f"  {kind} {seed}, text_layer={layer}: {each}")
            print(
                f"{kind}: of {given.pages}, {right['ignore']} by OCR and {right['auto']} with auto"
            )


if __name__ == "__main__":
    main()
