"""Compare the ocr archive with RapidOCR and Tesseract: word F1 and speed, on one core.

    python -m loadtests.benchmarks.ocr_speed DIR... [--baseline OLD.mar]

It needs `make archive .venv/.dev-installed`. Each DIR is laid out as for `servekit evaluate ocr`.
Run nothing else on the machine meanwhile.
"""

import argparse
import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap, gmean

from loadtests.benchmarks.ocr_readers import load_rapidocr, read_with_servekit
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project
from servekit.common.samples import sample
from servekit.runtime.types import NDArray
from servekit.tasks.ocr.transcripts import read_transcripts
from servekit.tasks.ocr.word_f1 import WordCounts, count_words, word_f1

Reader = Callable[[bytes], str]
RESAMPLES = 5000


def archive_reader(model: LoadedArchive) -> Reader:
    for warning in model.record.warnings:
        print(warning)
    print(*model.pipeline.handler.networks.values(), sep=", ")
    return lambda data: str(read_with_servekit(model, data)["text"])


def read_with_tesseract(data: bytes) -> str:
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"}  # as its manual advises for throughput
    command = ["tesseract", "stdin", "stdout"]
    done = subprocess.run(command, input=data, capture_output=True, env=environment, check=True)
    return done.stdout.decode()


def rivals(cores: int) -> dict[str, Reader]:
    rapidocr = load_rapidocr(cores)
    readers: dict[str, Reader] = {"RapidOCR": lambda data: "\n".join(rapidocr(data).txts or [])}
    if shutil.which("tesseract"):
        return readers | {"Tesseract": read_with_tesseract}
    print("Tesseract is left out. To include it: apt-get install tesseract-ocr")
    return readers


def measure(folder: Path, readers: dict[str, Reader]) -> dict[str, tuple[float, NDArray]]:
    """Print the folder's figures. Returns our speed-up over each other reader, with resamples."""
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
        print(f"  {name:<9} F1 {word_f1(counts[name]).value:.4f}, {np.mean(seconds[name]):.2f} s")
    ours = np.array(seconds.pop("servekit"))
    speeds = {}
    for name, theirs in seconds.items():
        resampled = bootstrap(
            (theirs, ours), speed_up, n_resamples=RESAMPLES, paired=True, method="percentile"
        )
        speeds[name] = float(speed_up(np.array(theirs), ours)), resampled.bootstrap_distribution
        print(f"  speed over {name}: {with_interval(*speeds[name])}", flush=True)
    return speeds


def speed_up(their_seconds: NDArray, our_seconds: NDArray, axis: int = -1) -> NDArray:
    return np.asarray(their_seconds.sum(axis) / our_seconds.sum(axis))


def with_interval(ratio: float, resampled: NDArray) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(ratio, *np.quantile(resampled, [0.025, 0.975]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--baseline", type=Path, help="another OCR archive to compare with")
    parser.add_argument("--no-rivals", action="store_true", help="run only the archives")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-arguments.cores :])

    archives = {"servekit": Project().archive_path("ocr"), "baseline": arguments.baseline}
    readers = {} if arguments.no_rivals else rivals(arguments.cores)
    with ExitStack() as stack:
        for name, path in archives.items():
            if path:
                readers[name] = archive_reader(stack.enter_context(LoadedArchive(path, True)))
        for read in readers.values():
            read(sample("receipt.png"))
        speeds = [measure(folder, readers) for folder in arguments.folders]
    for name in speeds[0]:
        ratios, resamples = zip(*(each[name] for each in speeds), strict=True)
        print(f"geometric mean over {name}: {with_interval(gmean(ratios), gmean(resamples))}")


if __name__ == "__main__":
    main()
