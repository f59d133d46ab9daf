"""Saves a result: the raw samples, result.json and report.html."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from servekit.bench.analysis.result import RESULT_FILE, Result
from servekit.bench.analysis.runs import Run
from servekit.bench.report.folder import REPORT_FILE, set_aside
from servekit.common.files import replace_file

SAMPLES_FILE = "samples.jsonl"
COMPARISON_FILE = "comparison.json"


def save(folder: Path, result: Result, runs: Sequence[Run]) -> None:
    from servekit.bench.report.page import render  # imports matplotlib

    set_aside(folder, SAMPLES_FILE, RESULT_FILE, REPORT_FILE)
    replace_file(folder / SAMPLES_FILE, b"".join(_sample_lines(runs)))
    replace_file(folder / RESULT_FILE, result.model_dump_json(indent=2).encode())
    replace_file(folder / REPORT_FILE, render(result, runs).encode())


def _sample_lines(runs: Sequence[Run]) -> Iterator[bytes]:
    for number, run in enumerate(runs):
        for sample in run.samples:
            row = {
                "run": number,
                "name": sample.name,
                "measured": run.counts(sample),
                "due_s": round(sample.due, 6),
                "lag_ms": round(1000 * (sample.sent - sample.due), 3),
                "latency_ms": round(sample.latency_ms, 3),
                "images": sample.images,
                "error": sample.error,
            }
            yield f"{json.dumps(row)}\n".encode()
