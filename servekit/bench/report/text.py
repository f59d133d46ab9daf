"""Describing a result in words, for both the terminal and the report."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from servekit.bench.analysis.result import Goal, Result, Summary
from servekit.bench.analysis.runs import Run
from servekit.bench.load.plan import MAX_ERROR_RATE, counted
from servekit.bench.report.folder import REPORT_FILE
from servekit.common.intervals import Interval
from servekit.common.terminal import say, table, warn
from servekit.runtime.messages import listed

_MODEL_COLUMNS = ("model", "verdict", "target", "p99 ms", "p50 ms", "images/s", "errors")
_MODEL_VERDICTS = {
    "missed": "The target was MISSED by",
    "can't tell": "Can't tell for",
    "met": "The target was met by",
}


def print_result(result: Result, folder: Path) -> None:
    for sentence, _ in verdicts(result):
        say(sentence)
    print_summary(lines(result), result.warnings, folder)


def print_summary(lines: Iterable[str], warnings: Iterable[str], folder: Path) -> None:
    for warning in warnings:
        warn(warning)
    for line in lines:
        say(line)
    say(f"Saved: {folder / REPORT_FILE}")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def bounds(interval: Interval) -> str:
    if interval.value is None:
        return "too few samples"
    if interval.high is None:
        return "too few samples for an interval"
    return f"{number(interval.low)} to {number(interval.high)}"


def figures(summary: Summary) -> list[tuple[str, Interval, str]]:
    """The name, interval and unit of each headline figure."""
    latencies = {"p50": summary.p50_ms, "p95": summary.p95_ms, "p99": summary.p99_ms}
    return [("throughput", summary.throughput, "images/s")] + [
        (name, interval, "ms") for name, interval in latencies.items()
    ]


def method(result: Result) -> str:
    runs = [run for run in result.runs if run.load == result.load]
    if result.intervals == "within-run":
        blocks = f"{len(result.blocks)} blocks of {result.blocks[0].seconds:.3g} s"
        return f"95% within-run intervals over {blocks}"
    whole = [run for run in runs if run.seconds and not run.aborted]
    if not whole:
        return "no whole run was measured"
    length = f" of {whole[0].seconds:.3g} s" if result.load.mode != "burst" else ""
    return f"95% intervals over {counted(len(whole), 'run')}{length}"


def brief(run: Run) -> str:
    each = run.figures()
    speed, p95 = number(each.throughput), number(each.p95_ms)
    return f"{run.load}: {speed} images/s, p95 {p95} ms, {each.errors} errors"


def burst_time(result: Result) -> str | None:
    runs = [run for run in result.runs if run.load.mode == "burst" and not run.aborted]
    if not runs:
        return None
    return f"A burst took {number(sum(run.seconds for run in runs) / len(runs))} s on average."


def verdict(goal: Goal, result: Result) -> str:
    outcome = outcome_of(goal)
    if goal.name == "error_rate":
        return f"Error rate at most {goal.limit:.2%}: {outcome}, with {goal.reached:.2%}."
    if goal.reached is not None:
        reached = f"with an upper bound of {number(goal.reached)} ms"
    else:
        reached = f"with too {'few samples' if goal.seconds_needed else 'many late or failed'}"
    advice = f" Measure for {duration(goal.seconds_needed)} in all." if goal.seconds_needed else ""
    name, load = goal.name.removesuffix("_ms"), goal.load or result.load
    return f"{name} within {goal.limit:g} ms at {load}: {outcome}, {reached}.{advice}"


def outcome_of(goal: Goal) -> str:
    return "MISSED" if goal.verdict == "missed" else goal.verdict


def duration(seconds: float) -> str:
    unit, name = (3600, "h") if seconds > 7200 else (60, "min") if seconds > 120 else (1, "s")
    return f"{math.ceil(seconds / unit):,} {name}"


def verdicts(result: Result) -> Iterator[tuple[str, str]]:
    """The sentences that a report opens with, each with the verdict that it states."""
    yield from ((verdict(goal, result), goal.verdict) for goal in result.goals if not goal.model)
    for kind, words in _MODEL_VERDICTS.items():
        if goals := [goal for goal in result.goals if goal.model and goal.verdict == kind]:
            names = listed([str(goal.model) for goal in goals], 5)
            sentence = (
                f"{words} {len(goals):,} of {counted(len(result.targets), 'model')}: {names}."
            )
            if needs := [goal.seconds_needed for goal in goals if goal.seconds_needed]:
                span = " to ".join(dict.fromkeys(map(duration, (min(needs), max(needs)))))
                sentence += f" Measure for {span} in all."
            yield sentence, kind
    if best := result.best:
        which = "meets the target" if result.goals else f"fails at most {MAX_ERROR_RATE:.0%}"
        speed = number(best.summary.throughput.value)
        yield f"The best load that {which} is {best.load}, at {speed} images/s.", "met"


def costs(result: Result) -> Iterator[str]:
    if result.time_ms:
        parts = ", ".join(f"{part} {number(ms)}" for part, ms in result.time_ms.items())
        yield f"A request's mean time, in ms: {parts}."
    if server := result.server:
        yield (
            f"The server used {server.busy_cores:.2f} cores, or "
            f"{number(server.cpu_ms_per_request)} ms of CPU a request, and "
            f"{server.memory_mib:,.0f} MiB."
        )


def model_goals(result: Result) -> dict[str, Goal]:
    """Each model's goal, the missed ones first."""
    order = list(_MODEL_VERDICTS)
    goals = sorted(result.goals, key=lambda goal: order.index(goal.verdict))
    return {goal.model: goal for goal in goals if goal.model}


def target_of(goal: Goal) -> str:
    return "1% errors" if goal.name == "error_rate" else f"{goal.limit:,g} ms"


def lines(result: Result) -> Iterator[str]:
    headline = result.headline
    yield f"{result.name}: {headline.load}; {method(result)}"
    yield from summary_lines(headline.summary)
    yield from costs(result)
    # A rate search's curve holds its steps, and only its goal names no load.
    for point in result.curve if all(goal.load for goal in result.goals) else []:
        if point.load != headline.load:
            yield f"{result.name}: {point.load}"
            yield from summary_lines(point.summary)
    if goals := model_goals(result):
        rows = [_model_row(name, result.models[name], goal) for name, goal in goals.items()]
        yield from table([_MODEL_COLUMNS, *rows], left=2)
    else:
        for name, summary in result.models.items():
            yield f"{name} in this mix"
            yield from summary_lines(summary)
    for name, summary in result.management.items():
        yield (
            f"{name}: {summary.requests} requests, {summary.errors} errors, "
            f"p50 {number(summary.p50_ms.value)} ms"
        )
    for error in result.errors_by_kind[:5]:
        yield f"{error.count:,} x {error.kind} from {error.name}: {error.example!r}"
    if sentence := burst_time(result):
        yield sentence


def _model_row(name: str, summary: Summary, goal: Goal) -> tuple[str, ...]:
    p99 = summary.p99_ms
    return (
        name,
        outcome_of(goal),
        target_of(goal),
        number(p99.value) + (f" ({bounds(p99)})" if p99.high else ""),
        number(summary.p50_ms.value),
        number(summary.throughput.value),
        f"{summary.errors:,} of {summary.requests:,}",
    )


def summary_lines(summary: Summary) -> Iterator[str]:
    for name, interval, unit in figures(summary):
        yield f"  {name:<11}{number(interval.value):>8} {unit:<9}({bounds(interval)})"
    yield f"  {'errors':<11}{summary.errors:>8,} of {summary.requests:,} requests"
