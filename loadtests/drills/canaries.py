"""A drill of `deploy --canary`, with a failing, a slow and a good version."""

import time
from concurrent.futures import ThreadPoolExecutor

from loadtests.drills.client import closed_loop, describe_counts, error_kinds
from loadtests.drills.report import DrillReport
from loadtests.drills.server import DrillServer
from servekit.bench.analysis.runs import Sample

# Only the drill's own requests ask for two labels, so this version passes its warm-up.
_FAILING = """
import random
from servekit.runtime.errors import HandlerError
from servekit.runtime.pipeline import Pipeline
_run = Pipeline.run_in_turns
def _failing(self, requests, clock):
    *_, replies = _run(self, requests, clock)
    yield [
        request.encoder.encode_error(HandlerError("The drill's fault."))
        if "top_k" in request.options and random.random() < 0.05 else reply
        for request, reply in zip(requests, replies)
    ]
Pipeline.run_in_turns = _failing
"""
_SLOW = """
import time
from servekit.runtime.pipeline import Pipeline
_run = Pipeline.run_in_turns
def _slow(self, requests, clock):
    began = time.monotonic()
    *_, replies = _run(self, requests, clock)
    time.sleep(time.monotonic() - began)
    yield replies
Pipeline.run_in_turns = _slow
"""
# Each version's added code, and the words of the right verdict.
VERSIONS = {
    "fails 5%": (_FAILING, "fails more requests"),
    "twice as slow": (_SLOW, "takes over"),
    "identical": ("# changes only the digest", "Promoting"),
}


def canaries(server: DrillServer, users: int, percent: float) -> DrillReport:
    report, client, name = DrillReport(), server.torchserve.client, server.archive.name
    for kind, (code, verdict) in VERSIONS.items():
        archive = server.archive_with_code(code)
        before, began = client.describe(name)["modelVersion"], time.monotonic()
        samples = list[Sample]()
        with ThreadPoolExecutor(1) as pool:
            deploy = pool.submit(server.project.run, "deploy", archive, f"--canary={percent}")
            while not deploy.done():
                samples += closed_loop(f"{server.url}?top_k=2", users, server.endless_requests(), 1)
        result = deploy.result()
        seconds, printed = time.monotonic() - began, result.stdout + result.stderr
        is_good = kind == "identical"
        is_replaced = client.describe(name)["modelVersion"] != before
        outcome = "promoted" if is_replaced else "rolled back"
        report.note(f"{kind}: {outcome} after {seconds:.0f} s; {describe_counts(samples)}")
        report.require(verdict in printed and is_replaced == is_good, f"{kind}: {printed}")
        report.require(len(client.versions(name)) == 1, f"{kind}: two versions are loaded")
        allowed = {"HTTP 500"} if code == _FAILING else set()
        report.require(error_kinds(samples) <= allowed, f"{kind}: a request was lost")
    return report
