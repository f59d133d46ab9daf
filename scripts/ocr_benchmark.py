"""The ocr archive against RapidOCR and Tesseract: word F1 and speed, from one run on one core.

    make archive .venv/.dev-installed
    .venv/bin/python scripts/ocr_benchmark.py DIR [MORE_DIRS...]

Each DIR is laid out as for `servekit evaluate ocr`. Run nothing else on the machine meanwhile.
"""

import argparse
import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.stats import gmean

from servekit.build.samples import sample
from servekit.offline.dataset import read_transcripts
from servekit.offline.loaded import LoadedArchive
from servekit.offline.word_f1 import WordCounts, count_words, word_f1
from servekit.project import Project
from servekit.runtime.errors import RequestError
from servekit.runtime.types import NDArray

Reader = Callable[[bytes], str]
RESAMPLES = 5000


def servekit_reader(model: LoadedArchive) -> Reader:
    def read(data: bytes) -> str:
        (reply,) = model.answer([data])
        if isinstance(reply, RequestError):
            raise reply
        return str(reply["text"])

    return read


def rapidocr_reader(threads: int) -> Reader:
    from rapidocr import RapidOCR

    # Its defaults, except that ONNX Runtime would count cores that this process may not use.
    settings = {"EngineConfig.onnxruntime.intra_op_num_threads": threads}
    engine = RapidOCR(params=settings | {"Global.log_level": "error"})
    return lambda data: "\n".join(engine(data).txts or [])


def read_with_tesseract(data: bytes) -> str:
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"}  # as its manual advises for throughput
    command = ["tesseract", "stdin", "stdout"]
    done = subprocess.run(command, input=data, capture_output=True, env=environment, check=True)
    return done.stdout.decode()


def measure(folder: Path, readers: dict[str, Reader]) -> tuple[float, NDArray]:
    """Print the folder's figures. Returns our speed over RapidOCR's, and resamples of it."""
    truths, _ = read_transcripts(folder)
    counts: dict[str, list[WordCounts]] = {name: [] for name in readers}
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    for path, truth in truths.items():
        data = path.read_bytes()
        for name in random.sample(list(readers), len(readers)):
            start = time.perf_counter()
            text = readers[name](data)
            seconds[name].append(time.perf_counter() - start)
            counts[name].append(count_words(text, truth))

    print(f"{folder.name}, {len(truths)} images")
    for name in readers:
        print(f"  {name:<9} F1 {word_f1(counts[name]).value:.3f}, {np.mean(seconds[name]):.2f} s")
    ours, theirs = np.array(seconds["servekit"]), np.array(seconds["RapidOCR"])
    picks = np.random.default_rng().integers(len(ours), size=(RESAMPLES, len(ours)))
    ratio, resampled = theirs.sum() / ours.sum(), theirs[picks].sum(1) / ours[picks].sum(1)
    print(f"  speed over RapidOCR's: {with_interval(ratio, resampled)}", flush=True)
    return ratio, resampled


def with_interval(ratio: float, resampled: NDArray) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(ratio, *np.quantile(resampled, [0.025, 0.975]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--cores", type=int, default=1)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-arguments.cores :])

    with LoadedArchive(Project().archive_path("ocr"), on_cpu=True) as model:
        print(*model.record.warnings, sep="\n")
        readers = {"servekit": servekit_reader(model), "RapidOCR": rapidocr_reader(arguments.cores)}
        if shutil.which("tesseract"):
            readers["Tesseract"] = read_with_tesseract
        else:
            print("Tesseract is left out. To include it: apt-get install tesseract-ocr")
        for read in readers.values():
            read(sample("receipt.png"))
        ratios, resamples = zip(
            *(measure(each, readers) for each in arguments.folders), strict=True
        )
    print(f"geometric mean: {with_interval(gmean(ratios), gmean(resamples))}")


if __name__ == "__main__":
    main()
