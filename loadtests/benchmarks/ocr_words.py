"""Count the words that get the right text and box, beside Tesseract, and time what words cost.

    python -m loadtests.benchmarks.ocr_words WORD_BOXES.json

The file lists [left, top, right, bottom, word] under the path of each image, relative to itself.
"""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from loadtests.benchmarks.ocr_readers import read_with_servekit
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project

Word = tuple[Any, ...]  # left, top, right, bottom and text


def tesseract_words(path: Path) -> list[Word]:
    done = subprocess.run(["tesseract", path, "stdout", "tsv"], capture_output=True, check=True)
    rows = [line.split("\t") for line in done.stdout.decode().splitlines()[1:]]
    sized: list[Word] = [(*map(int, row[6:10]), row[11]) for row in rows if row[0] == "5"]
    return [(x, y, x + width, y + height, text) for x, y, width, height, text in sized]


def count_right(found: list[Word], truths: list[Word]) -> int:
    def iou(a: Word, b: Word) -> float:
        overlap = np.clip(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0, None).prod()
        areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
        return float(overlap / (areas - overlap))

    return sum(any(e[4] == truth[4] and iou(e, truth) >= 0.5 for e in found) for truth in truths)


def main(listing: Path) -> None:
    totals: dict[str, Counter[str]] = {}
    seconds = {False: 0.0, True: 0.0}
    with LoadedArchive(Project().archive_path("ocr"), on_cpu=True) as model:
        for number, (name, truths) in enumerate(json.loads(listing.read_bytes()).items()):
            data, replies = (listing.parent / name).read_bytes(), {}
            read_with_servekit(model, data)  # so that both timings find its shapes compiled
            for has_words in (number % 2 == 0, number % 2 == 1):
                began = time.perf_counter()
                replies[has_words] = read_with_servekit(model, data, words=has_words)
                seconds[has_words] += time.perf_counter() - began
            words = (word for line in replies[True]["pages"][0]["lines"] for word in line["words"])
            ours = [(*np.min(e["box"], 0), *np.max(e["box"], 0), e["text"]) for e in words]
            totals.setdefault(Path(name).parent.name, Counter()).update(
                words=len(truths),
                servekit=count_right(ours, truths),
                Tesseract=count_right(tesseract_words(listing.parent / name), truths),
            )
    for folder, counts in totals.items():
        total = counts.pop("words")
        print(f"{folder}, {total} words:", *(f"{k} {n / total:.1%}" for k, n in counts.items()))
    print(f"words=true takes {seconds[True] / seconds[False] - 1:+.1%} of {seconds[False]:.0f} s")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
