"""Building a result from runs, with warnings that say what to do next."""

import math
import os
import platform
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib import metadata

import psutil

from servekit.bench.analysis.breakdown import Breakdown
from servekit.bench.analysis.result import Point, Result, ServerFigures
from servekit.bench.analysis.runs import (
    Run,
    errors_by_kind,
    is_within_run,
    replicates,
    stretch_needed,
    summarise,
    usable,
)
from servekit.bench.analysis.stats import samples_needed
from servekit.bench.load.plan import Load, Target, counted
from servekit.bench.load.replies import ANY_REPLY
from servekit.common.hardware import cpu_name
from servekit.runtime.cores import available_cores
from servekit.runtime.messages import listed
from servekit.runtime.types import Json

MIN_RUNS = 5
_MIN_IMAGES = 20
_MAX_THROUGHPUT_MARGIN = 0.1
_PACKAGES = ("servekit", "locust", "torchserve", "torch", "openvino")


def assemble(
    targets: list[Target],
    settings: dict[str, Json | None],
    runs: Sequence[Run],
    load: Load,
    warm_up: float,
    warn_of_few_replies: bool = True,
) -> Result:
    """The result's summary covers the runs made under `load`. Any other loads go in its curve."""
    models = [target.model for target in targets]
    inference = [run.only(set(models)) for run in runs]
    by_load = {each: [r for r in inference if r.load == each] for each in {r.load for r in runs}}
    main = by_load.get(load, [])
    others = sorted({sample.name for run in runs for sample in run.samples} - set(models))
    result = Result(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=_machine(),
        versions={"python": platform.python_version()}
        | {p: metadata.version(p) for p in _PACKAGES},
        targets=targets,
        settings=settings,
        warm_up_seconds=warm_up,
        load=load,
        intervals="within-run" if is_within_run(main) else "between-run",
        summary=summarise(main),
        runs=[run.figures() for run in inference],
        management={name: summarise([run.only([name]) for run in runs]) for name in others},
        errors_by_kind=errors_by_kind(runs),
    )
    if is_within_run(main):
        result.blocks = [block.figures() for block in replicates(main)]
    if len(by_load) > 1:
        loads = sorted(by_load, key=lambda each: (each.mode, each.amount))
        result.curve = [Point(load=each, summary=summarise(by_load[each])) for each in loads]
    if len(models) > 1 or result.is_traffic:
        result.models = {name: summarise([run.only([name]) for run in main]) for name in models}
    result.failure = next((run.aborted for run in runs if run.aborted), _why_nothing_counted(main))
    result.warnings = list(_warnings(result, len(usable(main)), warn_of_few_replies))
    # In a closed loop the users cap the queue, so it has no slow swings.
    if load.mode == "rate" and not result.failure and (stretch := stretch_needed(main)) > 1:
        result.warnings.append(
            "The runs are too short for how slowly latency swings at this load, so the intervals "
            f"may be too narrow. Make each at least {math.ceil(stretch * main[0].seconds):,} s."
        )
    add_costs(result, runs)
    return result


def add_costs(result: Result, runs: Sequence[Run]) -> None:
    """Add where the time went, and what the server used, at the headline's load."""
    load, models = result.headline.load, {target.model for target in result.targets}
    runs = [run.only(models) for run in usable(runs) if run.load == load]
    engines = (each.get("engines", ()) for each in result.settings.values() if each)
    breakdown = Breakdown({network for each in engines for network in each})
    for run in runs:
        breakdown.add(run)
    result.time_ms = breakdown.mean_ms()
    uses = [run.server for run in runs if run.server]
    if len(uses) == len(runs) and (sent := sum(len(run.samples) for run in runs)):
        each_request = sum(use.cpu_seconds for use in uses) / sent
        rate = sum(len(run.measured) for run in runs) / sum(run.seconds for run in runs)
        result.server = ServerFigures(
            cpu_ms_per_request=1000 * each_request,
            busy_cores=each_request * rate,
            memory_mib=max(use.memory_mib for use in uses),
        )


def _why_nothing_counted(runs: Sequence[Run]) -> str | None:
    if any(run.all_failed for run in runs):
        return "A run had no successful request. See the errors, and the server's log."
    if not any(run.measured or run.throughput for run in runs):
        return "No request fell in the measured time. Measure for longer."
    return None


def _warnings(result: Result, whole_runs: int, warn_of_few_replies: bool) -> Iterator[str]:
    summary = result.summary
    if unknown := [model for model, settings in result.settings.items() if settings is None]:
        yield (
            f"No management API answered for {listed(unknown)}, so no worker and batch settings "
            "are recorded. If that API is not on the port after the URL's, give --management-url."
        )
    known = filter(None, result.settings.values())
    yield from dict.fromkeys(warning for each in known for warning in each.get("warnings", []))
    if invalid := sum(not run.valid for run in result.runs):
        yield (
            f"{invalid} of {len(result.runs)} runs are invalid: the load generator was the "
            "bottleneck, so the server may be faster than shown. Run the generator on other "
            "cores, or use locust --processes."
        )
    if summary.errors:
        yield (
            f"{summary.errors:,} of {summary.requests:,} requests failed, and are in neither the "
            "throughput nor the percentiles. For 503s, lower the load or raise jobQueueSize."
        )
    if result.failure:
        return
    if idle := [name for name, each in result.models.items() if not each.requests]:
        fix = "Run longer." if result.is_traffic else "Use more users, or give a larger share."
        yield f"{listed(idle)} got no requests. {fix}"
    successes, needed = summary.requests - summary.errors, samples_needed(0.99)
    if warn_of_few_replies and successes < needed:
        yield f"p99 has no interval below {needed} replies, and there were {successes}. Run longer."
    if result.intervals == "within-run":
        yield (
            "The intervals come from blocks of one run, and miss what changes between runs. For a "
            "figure to publish, use `servekit bench --runs 10`."
        )
    elif whole_runs < MIN_RUNS:
        yield f"{whole_runs} runs are too few to trust an interval. Use --runs {MIN_RUNS} or more."
    yield from _throughput_warnings(result)
    if few := [target for target in result.targets if target.image_count < _MIN_IMAGES]:
        most = counted(max(target.image_count for target in few), "different image")
        has_folders = all(target.images and target.images.is_dir() for target in few)
        fix = (
            f"put {_MIN_IMAGES} or more in the folder"
            if has_folders
            else "name a folder of your own with --images"
        )
        names = listed([target.model for target in few])
        yield f"{names} got only {most}. Speed depends on the images, so {fix}."
    if unchecked := [target.model for target in result.targets if target.reply == ANY_REPLY]:
        yield f"The replies of {listed(unchecked)} were not checked: any 2xx counted as valid."


def _throughput_warnings(result: Result) -> Iterator[str]:
    throughput = result.summary.throughput
    if not (throughput.value and throughput.high):
        return
    if result.load.mode == "rate":
        offered = result.load.amount * result.targets[0].files_per_request
        if throughput.high < 0.95 * offered:
            yield (
                f"The server answered {throughput.value:.1f} of the {offered:.1f} images/s "
                "offered, so latency grows with a run's length. Find a sustainable rate with "
                "--p99 MS."
            )
    elif (margin := throughput.high / throughput.value - 1) > _MAX_THROUGHPUT_MARGIN:
        yield (
            f"Throughput is known only to within {margin:.0%}. Stop other work on the machine, or "
            "make more or longer runs."
        )


def _machine() -> Json:
    return {
        "cpu": cpu_name(),
        "cores": available_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "system": platform.platform(),
        "load_average": round(os.getloadavg()[0], 2),
    }
