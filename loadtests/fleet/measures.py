"""servekit's own measures. Each yields the lines of its result."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from loadtests.copies import requests_for
from loadtests.drills.client import Request, closed_loop, describe_counts, poisson, send
from loadtests.fleet.results import interval
from loadtests.fleet.site import Site, Started
from loadtests.fleet.traffic import (
    answers_a_second,
    lone_ms,
    median_ms,
    watching_memory,
    zipf,
)
from servekit.bench.analysis.stats import mean_interval, paired_ratio, quantile_of
from servekit.common.memory import session_mib
from servekit.runtime.cores import available_cores

_STARTS = 3
_ROUNDS = 5
_USERS = 8 * available_cores()
_RAMP_SECONDS, _RUN_SECONDS = 5, 5
_ZIPF_LOAD, _ZIPF_SECONDS = 0.25, 120
_FLOODED, _QUIET_RATE, _QUIET_SECONDS = 4, 3, 6


def start(site: Site) -> Iterator[str]:
    """Times are medians of starts that take turns."""
    paths = list(site.paths.values())
    with site.serving(paths) as first:
        yield f"first start, with any unpacking and checking: {first.seconds:.1f} s"
    ones, fleets = [], []
    for _ in range(_STARTS):
        with site.serving(paths[:1]) as one:
            idle = session_mib(one.server.state.pid)
            ones.append(one.seconds)
        with site.serving(paths) as fleet:
            asleep = session_mib(fleet.server.state.pid)
            fleets.append((fleet.seconds, site.run("status")))
    restart, status = map(statistics.median, zip(*fleets, strict=True))
    yield f"one model: ready in {statistics.median(ones):.1f} s, with {idle:,.0f} MiB"
    yield f"{len(paths):,} models: ready again in {restart:.1f} s, with {asleep:,.0f} MiB"
    yield f"status: {status:.2f} s"


def scale(site: Site) -> Iterator[str]:
    """What must grow no faster than the count. Run it at two counts, with no earlier start."""
    paths = list(site.paths.values())
    with site.serving(paths) as first:
        yield f"first start: {first.seconds:.1f} s"
    with (
        site.serving(paths) as fleet,
        watching_memory(fleet.server.state.pid, readings := list[float]()),
    ):
        yield f"restart: {fleet.seconds:.1f} s, with {session_mib(fleet.server.state.pid):,.0f} MiB"
        yield f"status: {site.run('status'):.2f} s"
        state = fleet.server.state
        for url in (f"{state.metrics_url}/metrics", f"{state.inference_url}/openapi.json"):
            reply = httpx.get(url, trust_env=False, timeout=120).raise_for_status()
            seconds, size = reply.elapsed.total_seconds(), len(reply.content) / 2**20
            yield f"{reply.url.path}: {seconds:.2f} s, {size:.1f} MiB"
        samples = closed_loop(fleet.url, _USERS, zipf(site.requests, seed=0), seconds=30)
        yield f"Zipf: {answers_a_second(samples, 5, 30):.1f} a second; {describe_counts(samples)}"
    yield f"the most memory: {max(readings):,.0f} MiB"


def traffic(site: Site) -> Iterator[str]:
    """A second server holds the hot model alone, so that the two can take turns."""
    readings, hot = list[float](), site.requests[site.names[0]]
    with (
        site.serving(list(site.paths.values())) as fleet,
        site.beside().serving([site.paths[site.names[0]]]) as alone,
        watching_memory(fleet.server.state.pid, readings),
    ):
        wakes = [lone_ms(fleet.url, site.requests[name][0]) for name in reversed(site.names)]
        wake = statistics.median(wakes)
        yield f"waking every model in turn: median {wake:,.0f} ms, slowest {max(wakes):,.0f} ms"
        rates = [[_hot_rate(each, hot) for each in (fleet, alone)] for _ in range(_ROUNDS)]
        among, capacity = zip(*rates, strict=True)
        yield f"one model alone: {interval(mean_interval(capacity))} a second"
        yield f"  and then holding {session_mib(alone.server.state.pid):,.0f} MiB"
        yield f"among the fleet, over alone: {interval(paired_ratio(among, capacity))}"
        rate, before = _ZIPF_LOAD * statistics.mean(capacity), _wakes(fleet)
        samples = send(fleet.url, poisson(rate, zipf(site.requests, seed=0), _ZIPF_SECONDS))
        p99 = quantile_of([each.latency_ms for each in samples], 0.99)
        yield f"Zipf at {rate:.1f} a second: {describe_counts(samples)}"
        yield f"  {_wakes(fleet) - before} wakes, p50 {median_ms(samples):,.0f} ms"
        yield f"  p99 {p99:,.0f} ms, or {p99 / wake:.2f} lone wakes"
        every = itertools.cycle(requests[0] for requests in site.requests.values())
        samples = closed_loop(fleet.url, len(site.names), every, seconds=30)
        yield f"a user for every model at once: {describe_counts(samples)}"
        yield f"  p50 {median_ms(samples):,.0f} ms"
    yield f"the most memory in {len(readings)} readings: {max(readings):,.0f} MiB"


def fairness(site: Site) -> Iterator[str]:
    flooded = site.names[:_FLOODED]
    floods = [itertools.cycle(site.requests[name]) for name in flooded]
    for priority in ("normal", "high"):
        quiet = requests_for(name := f"quiet-{priority}", site.originals)
        archives = [site.copy(name, priority=priority), *(site.paths[each] for each in flooded)]
        with site.serving(archives) as started, ThreadPoolExecutor(_FLOODED) as pool:
            alone, beside = [], []
            for _ in range(_ROUNDS):
                alone.append(_quiet_p50(started, quiet))
                loads = [
                    pool.submit(closed_loop, started.url, _USERS, each, _QUIET_SECONDS + 3)
                    for each in floods
                ]
                time.sleep(2)
                beside.append(_quiet_p50(started, quiet))
                for load in loads:
                    load.result()
        yield (
            f"a quiet model of priority {priority}: p50 {statistics.mean(alone):.1f} ms alone, and "
            f"{interval(paired_ratio(beside, alone))} times that beside {_FLOODED} flooded ones"
        )


def _hot_rate(started: Started, requests: Sequence[Request]) -> float:
    """Each run starts once the model has given its extra workers back."""
    name, client = requests[0].model, started.server.client
    while client.status().defaults[name].ready_workers > 1:
        time.sleep(0.5)
    end = _RAMP_SECONDS + _RUN_SECONDS
    samples = closed_loop(started.url, _USERS, itertools.cycle(requests), end)
    return answers_a_second(samples, _RAMP_SECONDS, end)


def _quiet_p50(started: Started, requests: Sequence[Request]) -> float:
    schedule = poisson(_QUIET_RATE, itertools.cycle(requests), _QUIET_SECONDS)
    return median_ms(send(started.url, schedule))


def _wakes(started: Started) -> int:
    return sum(each.wakes for each in started.server.client.status().models)
