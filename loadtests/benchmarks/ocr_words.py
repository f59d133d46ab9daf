"""Count the words that get the right text and box, beside Tesseract, and time what words cost.

    python -m loadtests.benchmarks.ocr_words WORD_BOXES.json

The file lists [left, top, right, bottom, word] under the path of each image, relative to itself.
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from loadtests.benchmarks.ocr_readers import read_with_servekit
from servekit.bench.analysis.stats import paired_ratio
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project

ROUNDS = 8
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


def show_accuracy(model: LoadedArchive, truths_by_path: dict[Path, list[Word]]) -> None:
    totals: dict[str, Counter[str]] = {}
    for path, truths in truths_by_path.items():
        lines = read_with_servekit(model, path.read_bytes(), words=True)["pages"][0]["lines"]
        words = (word for line in lines for word in line["words"])
        ours = [(*np.min(e["box"], 0), *np.max(e["box"], 0), e["text"]) for e in words]
        totals.setdefault(path.parent.name, Counter()).update(
            words=len(truths),
            servekit=count_right(ours, truths),
            Tesseract=count_right(tesseract_words(path), truths),
        )
    for folder, counts in totals.items():
        total = counts.pop("words")
        print(f"{folder}, {total} words:", *(f"{k} {n / total:.1%}" for k, n in counts.items()))


def show_time_ratio(model: LoadedArchive, images: list[bytes]) -> None:
    """Time each image with and without words, in random order, once for each round."""
    seconds = {False: [0.0] * ROUNDS, True: [0.0] * ROUNDS}
    for image in images:
        read_with_servekit(model, image)  # so that every timing finds its shapes compiled
        for round_number in range(ROUNDS):
            for has_words in random.sample(list(seconds), 2):
                began = time.perf_counter()
                read_with_servekit(model, image, words=has_words)
                seconds[has_words][round_number] += time.perf_counter() - began
    ratio = paired_ratio(seconds[True], seconds[False])
    print(f"Time with words=true over time without: {ratio.describe('.3f')}")


def main(listing: Path) -> None:
    truths_by_path = {listing.parent / k: v for k, v in json.loads(listing.read_bytes()).items()}
    with LoadedArchive(Project().archive_path("ocr"), on_cpu=True) as model:
        show_accuracy(model, truths_by_path)
        show_time_ratio(model, [path.read_bytes() for path in truths_by_path])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
