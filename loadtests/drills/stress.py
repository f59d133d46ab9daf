"""Drills that stress the server: too many requests, very large ones, or a long run of them."""

import base64
import itertools
import json
import random
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from loadtests.drills.client import (
    OVERLOADED,
    Request,
    background_load,
    describe_counts,
    error_kinds,
    poisson,
    send,
)
from loadtests.drills.report import DrillReport
from loadtests.drills.server import DrillServer
from servekit.bench.analysis.runs import Run, Sample
from servekit.bench.analysis.stats import quantile_of
from servekit.bench.load.payloads import Payload, make_payloads
from servekit.bench.load.plan import Load
from servekit.common.memory import memory_mib

_NORMAL_LOAD, _OVERLOAD = 0.5, 3  # times the capacity
_JVM_OVERHEAD_MIB = 300  # code, classes and threads, which the JVM's two limits leave out
_BAD_SHARE = 0.05


def overload(server: DrillServer, capacity: float, seconds: float, margin: float) -> DrillReport:
    """`margin` is the seconds of normal load before and after the overload."""
    report, restarts, requests = DrillReport(), server.restarts(), server.endless_requests()
    normal, high = _NORMAL_LOAD * capacity, _OVERLOAD * capacity
    phases = [(0, margin, normal), (margin, seconds, high), (margin + seconds, margin, normal)]
    schedule = [
        (start + offset, request)
        for start, length, rate in phases
        for offset, request in poisson(rate, requests, length)
    ]
    samples = send(server.url, schedule)
    overload_start = samples[0].due - schedule[0][0] + margin
    samples = [sample.shifted(-overload_start) for sample in samples]

    throughput = Run(Load(mode="rate", amount=high), samples, seconds).throughput
    usual_ms = quantile_of([each.latency_ms for each in samples if each.due < 0], 0.99)
    refusal_ms = [each.latency_ms for each in samples if each.error == OVERLOADED]
    slow = [each.due for each in samples if each.error or each.latency_ms > 2 * usual_ms]
    recovery = max([seconds, *slow]) - seconds
    report.note(f"{high:.0f} requests/s for {seconds:g} s: {describe_counts(samples)}")
    report.note(f"good replies: {throughput:.1f} a second, {throughput / capacity:.0%} of capacity")
    if refusal_ms:
        report.note(f"99% of the 503s came within {quantile_of(refusal_ms, 0.99):.0f} ms")
        report.check_target(quantile_of(refusal_ms, 0.99) < 500, "the 503s were slow")
    report.note(
        f"{recovery:.1f} s later, at half the capacity, every request was again within twice the "
        f"usual p99 of {usual_ms:.0f} ms"
    )
    report.require(refusal_ms, "no request was refused, so the server was not overloaded")
    report.require(error_kinds(samples) <= {OVERLOADED}, "a request failed with other than 503")
    report.require(server.restarts() == restarts, "a worker was restarted")
    report.check_target(throughput > 0.8 * capacity, "good replies fell below 80% of the capacity")
    report.check_target(recovery < 5, "latency took over 5 s to recover")
    return report


def large_uploads(server: DrillServer, rate: float, waves: Sequence[int]) -> DrillReport:
    """Each wave is that many clients at once, beside ordinary requests at `rate`. Half of the
    uploads are as large as the model allows. The rest are as large as the server allows, so the
    model refuses them."""
    assert server.archive.record
    report, restarts, settings = DrillReport(), server.restarts(), server.torchserve.settings()
    limit, request = int(server.archive.record.limits.request_mib * 2**20), server.requests[0]
    uploads = []
    for size in (min(limit, settings.max_request_size), settings.max_request_size):
        padded = request.with_body(request.payload.body.ljust(size, b"\0"))
        uploads.append(padded._replace(status=200 if size <= limit else 413))

    def wave(clients: int) -> list[Sample]:
        return send(server.url, [(0.0, uploads[n % 2]) for n in range(clients)])

    jvm, jvm_peak, peak = psutil.Process(server.torchserve.state.pid), 0.0, 0.0
    with (
        background_load(server.url, rate, server.endless_requests()) as ordinary,
        ThreadPoolExecutor(1) as pool,
    ):
        sending = pool.submit(lambda: [sample for clients in waves for sample in wave(clients)])
        while not sending.done():
            jvm_peak = max(jvm_peak, jvm.memory_info().rss / 2**20)
            peak = max(peak, memory_mib([jvm.pid, *(each.pid for each in jvm.children(True))]))
            time.sleep(0.2)
    samples, jvm_limit = sending.result(), _jvm_limit_mib(settings.properties.get("vmargs", ""))
    # A few large uploads too, which would fail if the waves' buffers had not been freed.
    after = wave(4) + send(server.url, poisson(rate, server.endless_requests(), 3))
    report.note(f"waves of {', '.join(map(str, waves))} uploads: {describe_counts(samples)}")
    report.note(f"the slowest upload took {max(each.end - each.due for each in samples):.1f} s")
    report.note(f"ordinary requests meanwhile: {describe_counts(ordinary)}")
    report.note(f"requests afterwards: {describe_counts(after)}")
    report.note(f"the JVM peaked at {jvm_peak:,.0f} MiB, with limits of {jvm_limit:,.0f} MiB")
    report.note(f"the whole server peaked at {peak:,.0f} MiB")
    report.require(jvm_peak < jvm_limit + _JVM_OVERHEAD_MIB, "the JVM outgrew its limits")
    report.require(not error_kinds(after), "the server did not recover")
    report.require(error_kinds(samples) <= {OVERLOADED}, "an upload failed with other than 503")
    report.require(not error_kinds(ordinary), "an ordinary request failed")
    report.require(server.restarts() == restarts, "a worker was restarted")
    return report


def soak(server: DrillServer, rate: float, count: int) -> DrillReport:
    """Send `count` requests of every form, some of them bad, and look for leaks."""
    report, restarts, requests = DrillReport(), server.restarts(), _mixed(server.requests)
    jvm = server.torchserve.state.pid
    samples, jvm_mib, workers_mib, open_files = [], [], [], list[float]()
    for _ in range(4):
        quarter = itertools.islice(requests, count // 4)
        samples += send(server.url, poisson(rate, quarter, seconds=3600))
        time.sleep(1)  # for the JVM to close the connections
        pids = server.torchserve.process_ids()
        jvm_mib.append(memory_mib([jvm]))
        workers_mib.append(memory_mib(set(pids) - {jvm}))
        open_files.append(sum(psutil.Process(pid).num_fds() for pid in pids))
    report.note(f"{describe_counts(samples)}, where a bad request's expected error counts as good")
    usage = [("JVM's MiB", jvm_mib), ("workers' MiB", workers_mib), ("open files", open_files)]
    for name, values in usage:
        report.note(f"{name} after each quarter: {', '.join(f'{each:,.0f}' for each in values)}")
        report.check_target(values[-1] < 1.05 * values[0], f"{name} grew by over 5%")
    report.require(not error_kinds(samples), "a request was lost")
    report.require(server.restarts() == restarts, "a worker was restarted")
    report.require(open_files[-1] < open_files[0] + 10, "files were left open")
    return report


def _mixed(good: Sequence[Request]) -> Iterator[Request]:
    """An endless mix of raw, JSON, multipart and bad requests."""
    rng = random.Random(0)
    while True:
        raw, other = rng.choices(good, k=2)
        image = raw.payload.body
        fields = {"image": base64.b64encode(image).decode()}
        if rng.random() < _BAD_SHARE:
            yield rng.choice(
                [
                    raw.with_body(b"plain text")._replace(status=415),
                    raw.with_body(image[:60])._replace(status=400),
                    raw.with_body(b"")._replace(status=400),
                    Request(_json_payload('{"image": '), status=400),
                    Request(_json_payload(json.dumps(fields | {"no_such_option": 1})), status=400),
                ]
            )
            continue
        (form,) = make_payloads([image, other.payload.body], files=2)
        as_json = Request(_json_payload(json.dumps(fields)), raw.results)
        as_form = Request(form, raw.results + other.results)
        yield rng.choices([raw, as_json, as_form], weights=[7, 2, 1])[0]


def _json_payload(text: str) -> Payload:
    return Payload(text.encode(), "application/json", 1)


def _jvm_limit_mib(vmargs: str) -> float:
    """The heap's limit plus that of direct buffers."""
    limits = re.findall(r"(?:-Xmx|MaxDirectMemorySize=)(\d+)([mg])", vmargs, re.I)
    return sum(int(size) * (1024 if unit in "gG" else 1) for size, unit in limits)
