"""Drills that replace or kill a part of the server, under a load of `rate` requests a second."""

import time
from contextlib import suppress

import psutil

from loadtests.drills.client import (
    NO_REPLY,
    WRONG_ANSWER,
    background_load,
    describe_counts,
    error_kinds,
)
from loadtests.drills.report import DrillReport
from loadtests.drills.server import DrillServer

_RECOVERY_TIMEOUT_SECONDS = 120
_SUSPEND_SECONDS = 1
_MISSING_MODULE = "a_missing_library"


def roll_outs(server: DrillServer, rate: float, steps: int) -> DrillReport:
    """Deploy and roll back in turn. After the first step, try to deploy a broken archive."""
    report, name, first_top_k = DrillReport(), server.archive.name, server.served_top_k()
    archives = {top_k: server.archive_with_top_k(top_k) for top_k in (1, 2)}
    broken, seconds = server.archive_with_code(f"import {_MISSING_MODULE}"), []
    with background_load(server.url, rate, server.endless_requests()) as samples:
        for step in range(steps):
            is_rollback, began = step % 2 == 1, time.monotonic()
            top_k = first_top_k if is_rollback else 1 + step // 2 % 2
            command = ("rollback", name) if is_rollback else ("deploy", archives[top_k])
            done = server.project.run(*command)
            seconds.append(time.monotonic() - began)
            report.require(done.returncode == 0, f"step {step + 1} failed: {done.stderr}")
            if step == 0:
                refusal = server.project.run("deploy", broken)
                is_shown = refusal.returncode == 1 and _MISSING_MODULE in refusal.stderr
                report.require(is_shown, f"the broken archive's error was not shown: {refusal}")
            report.require(server.served_top_k() == top_k, f"step {step + 1} left a wrong version")
    report.note(f"{steps} deploys and rollbacks, and a broken archive: {describe_counts(samples)}")
    report.note(f"a step took {min(seconds):.0f} to {max(seconds):.0f} s")
    report.note(f"the slowest request took {max(each.end - each.due for each in samples):.2f} s")
    report.require(not error_kinds(samples), "a request was lost")
    report.require(len(server.torchserve.client.versions(name)) == 1, "an old version is loaded")
    return report


def worker_killed(server: DrillServer, rate: float, margin: float) -> DrillReport:
    """`margin` is the seconds of load before the kill, and after the recovery."""
    report = DrillReport()
    with background_load(server.url, rate, server.endless_requests()) as samples:
        time.sleep(margin)
        workers = server.worker_pids()
        # A suspended worker holds its next batch. Killing an idle worker would prove less.
        (worker := psutil.Process(min(workers))).suspend()
        time.sleep(_SUSPEND_SECONDS)
        worker.kill()
        killed_at = time.monotonic()
        while len(server.worker_pids() - {worker.pid}) < len(workers):
            if time.monotonic() > killed_at + _RECOVERY_TIMEOUT_SECONDS:
                report.failures.append("the worker did not come back")
                break
            time.sleep(0.1)
        recovery = time.monotonic() - killed_at
        time.sleep(margin)
    slowest = max(each.end - each.due for each in samples)
    report.note(f"{describe_counts(samples)}; the slowest took {slowest:.2f} s")
    report.note(f"a new worker was ready {recovery:.1f} s after the kill")
    report.require(not error_kinds(samples), "a request failed")
    report.check_target(recovery < 15, "the new worker took over 15 s")
    return report


def jvm_killed(server: DrillServer, rate: float, margin: float) -> DrillReport:
    """`margin` is the seconds of load before the kill."""
    report = DrillReport()
    processes = [psutil.Process(pid) for pid in server.torchserve.process_ids()]
    with background_load(server.url, rate, server.endless_requests()) as samples:
        time.sleep(margin)
        psutil.Process(server.torchserve.state.pid).kill()
        killed_at = time.monotonic()
        status = server.serve_process.wait(_RECOVERY_TIMEOUT_SECONDS)
        seconds = time.monotonic() - killed_at
    left = list(filter(_is_alive, processes))
    report.note(f"serve exited with {status} after {seconds:.1f} s")
    report.note(f"{len(left)} of {len(processes)} processes were left; {describe_counts(samples)}")
    report.require(status != 0, "serve exited with 0")
    report.require(not left, "a process was left")
    report.require(not error_kinds(samples) & {NO_REPLY, WRONG_ANSWER}, "a reply hung or was wrong")
    return report


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
