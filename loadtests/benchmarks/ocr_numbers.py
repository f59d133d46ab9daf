"""Count the printed numbers that the ocr archive and RapidOCR misread.

    python -m loadtests.benchmarks.ocr_numbers

It needs `make archive .venv/.dev-installed`, and Debian's fonts-liberation and fonts-dejavu-core.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from loadtests.benchmarks.ocr_readers import encode, load_rapidocr, read_with_servekit
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project
from servekit.tasks.ocr.export.number_pages import FONTS, Reading, number_pages, readings_in


def rapidocr_readings(result: Any) -> list[Reading]:
    pairs = zip(result.txts, result.boxes, strict=True) if result.txts else ()
    return [Reading(text, *np.mean(box, 0)) for text, box in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archive", type=Path, default=Project().archive_path("ocr"))
    parser.add_argument("--pages", type=int, default=84)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--fonts", nargs="+", default=FONTS)
    arguments = parser.parse_args()

    rapidocr, total = load_rapidocr(threads=1), 0
    errors: dict[str, list[str]] = {"servekit": [], "RapidOCR": []}
    with LoadedArchive(arguments.archive, on_cpu=True) as model:
        for page in number_pages(arguments.pages, arguments.seed, arguments.fonts):
            data = encode(page.image)
            errors["servekit"] += page.misread(readings_in(read_with_servekit(model, data)))
            errors["RapidOCR"] += page.misread(rapidocr_readings(rapidocr(data)))
            total += page.count
    for name, each in errors.items():
        print(f"{name} misread {len(each)} of {total} ({len(each) / total:.1%})")
        for error in dict.fromkeys(each):
            print(f"  {error}")


if __name__ == "__main__":
    main()
