"""The drill of the memory budget: the largest legal requests at once, beside ordinary ones."""

import io
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from loadtests.copies import requests_for
from loadtests.drills.client import (
    OVERLOADED,
    background_load,
    describe_counts,
    error_kinds,
    send,
)
from loadtests.drills.report import DrillReport
from loadtests.drills.server import DrillServer
from servekit.bench.analysis.runs import Sample
from servekit.bench.analysis.stats import quantile_of
from servekit.bench.load.payloads import make_payloads
from servekit.common.memory import MIB, session_mib

_SAMPLE_SECONDS = 0.05
_TOO_LARGE = "HTTP 413"
_FORMS = [(120, "PNG"), (45, "PNG"), (60, "JPEG"), (12, "WEBP"), (8, "TIFF"), (2, "PNG")]


def large_requests(server: DrillServer, models: Sequence[str], rate: float) -> DrillReport:
    """Every model gets each kind of large request at once. `models` are copies of the drill's."""
    assert server.archive.record
    report, restarts = DrillReport(), server.restarts()
    small = server.requests[0]
    padded = small.payload.body.ljust(int(server.archive.record.limits.request_mib * MIB), b"\0")
    colour = server.request_for(_flat(0.1, "PNG"))
    kinds = [colour._replace(payload=make_payloads([_flat(*each)], 1)[0]) for each in _FORMS]
    kinds.append(small.with_body(padded))
    url = server.url.removesuffix(server.archive.name)
    by_model = [requests_for(name, kinds) for name in models]
    ordinary = itertools.cycle([requests_for(name, [small])[0] for name in models])

    def waves() -> list[Sample]:
        """First a kind at a time, and then all kinds together."""
        groups = [*zip(*by_model, strict=True), itertools.chain(*by_model)]
        return [each for group in groups for each in send(url, [(0.0, one) for one in group])]

    readings, session = [], server.torchserve.state.pid
    with background_load(url, rate, ordinary) as beside, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(waves)
        while not sending.done():
            began = time.monotonic()
            readings.append(session_mib(session))
            time.sleep(max(0, began + _SAMPLE_SECONDS - time.monotonic()))
    samples, budget = sending.result(), server.torchserve.client.status().budget_bytes / MIB
    p99 = quantile_of([each.latency_ms for each in beside], 0.99)
    report.note(f"{len(samples)} large requests: {describe_counts(samples)}")
    report.note(f"ordinary requests meanwhile: {describe_counts(beside)}, p99 {p99:,.0f} ms")
    report.note(
        f"the peak of {len(readings):,} readings: {max(readings):,.0f} of {budget:,.0f} MiB"
    )
    report.require(max(readings) <= budget, "the server passed its budget")
    report.require(error_kinds(samples) <= {_TOO_LARGE, OVERLOADED}, "a large request failed")
    report.require(sum(not each.error for each in samples) > len(samples) / 2, "most were refused")
    report.require(not error_kinds(beside), "an ordinary request failed")
    report.require(server.restarts() == restarts, "a worker was restarted")
    return report


def _flat(megapixels: float, file_format: str) -> bytes:
    """A file of one colour, which is small however many pixels it has."""
    side = int(1000 * megapixels**0.5)
    image, file = Image.new("RGB", (side, side), "red"), io.BytesIO()
    image.save(
        file, file_format, compression="tiff_deflate", lossless=True, method=0, progressive=True
    )
    return file.getvalue()
