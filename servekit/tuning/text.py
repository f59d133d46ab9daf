"""Describing trials and their outcome in words, for both the terminal and the report."""

from collections.abc import Iterator, Sequence

from servekit.bench.analysis.breakdown import bottleneck
from servekit.bench.analysis.runs import Run
from servekit.bench.report.text import bounds, number, summary_lines
from servekit.tuning.outcome import Outcome, Validated
from servekit.tuning.space import Candidate, Space
from servekit.tuning.state import Trial


def stage(trial: Trial) -> str:
    return f"retest {trial.round}" if trial.round else "screen"


def trial_line(trial: Trial, p99_ms: float | None) -> str:
    start = f"{stage(trial):<10}{trial.candidate}"
    if trial.failure:
        return f"{start}: FAILED. {_short(trial.failure)}"
    score = f"about {number(trial.score)} requests/s within the target"
    score = score if p99_ms else f"{number(trial.score)} images/s"
    return f"{start}: {score}, p99 {number(trial.p99_ms)} ms, {trial.memory_mib:,.0f} MiB"


def validation_line(candidate: Candidate, run: Run) -> str:
    p99 = number(run.figures().p99_ms)
    return f"validate  {candidate}: {number(run.throughput)} images/s, p99 {p99} ms"


def verdict(outcome: Outcome) -> str:
    if outcome.verdict == "missed":
        return _closest(outcome)
    gain = outcome.gain
    ratio = ""
    if gain.value:
        p99 = outcome.p99_ms
        what = f"the estimated rate within {p99:g} ms" if p99 else "the throughput"
        ratio = f"{gain.value:.2f} times {what} (95% interval {gain.low:.2f} to {gain.high:.2f})"
    if outcome.verdict == "better":
        rest = f"gives {ratio}" if ratio else f"works, and the current settings {_fault(outcome)}"
        return f"{outcome.winner} {rest}."
    if outcome.winner == outcome.current:
        tried = len({trial.candidate for trial in outcome.trials})
        return (
            f"No gain: the current settings ({outcome.current}) won, of {tried} tried. Nothing is "
            "changed."
        )
    if (gain.low or 0) > 1:
        reason = "was not shown to meet the target"
    elif (gain.high or 1) < 1:
        reason = f"was slower on fresh runs: {ratio}"
    else:
        reason = f"gives {ratio}, which can't be told from no gain"
    return f"No gain: the best candidate ({outcome.winner}) {reason}. Nothing is changed."


def untried(space: Space, trials: Sequence[Trial]) -> str | None:
    """Name the layouts, and the batch sizes next to the best one, that the budget left out."""
    tried = {trial.candidate for trial in trials}
    best = max(trials, key=lambda trial: trial.score).candidate
    sizes = {each.batch_size for each in space.neighbours(best)} - {e.batch_size for e in tried}
    layouts = [each for each in space.layouts if all(each != e.layout for e in tried)]
    names = [*(f"batch {size}" for size in sorted(sizes)), *map(str, layouts)]
    return f"Never tried: {'; '.join(names)}. Raise --budget to try them." if names else None


def goal_line(proven: Validated) -> str | None:
    if proven.goal is None:
        return None
    state = "met" if proven.goal.met else "NOT MET"
    if proven.goal.reached is None:
        return f"{state}: too few replies, or too many errors, for an upper bound on p99"
    return f"{state}: p99's upper bound is {number(proven.goal.reached)} ms"


def lines(outcome: Outcome) -> Iterator[str]:
    for role, proven in reversed(outcome.proven.items()):
        yield f"{role}: {proven.candidate}; {proven.load}; {proven.rounds} fresh runs"
        yield from summary_lines(proven.summary)
        yield f"  {'memory':<11}{proven.memory_mib:>8,.0f} MiB"
        parts = ", ".join(f"{part} {number(ms)}" for part, ms in proven.time_ms.items())
        yield f"  {'mean ms':<11}{parts}"
        if line := goal_line(proven):
            yield f"  {'target':<11}{line}"
    if winner := outcome.proven.get("winner"):
        yield bottleneck(winner.time_ms, outcome.may_use_int8)
    if outcome.verdict == "no gain":
        yield f"For the current settings, the suggested jobQueueSize is {outcome.queue_size}."


def _fault(outcome: Outcome) -> str:
    failures = [t.failure for t in outcome.trials if t.candidate == outcome.current and t.failure]
    if failures:
        return f"do not ({_short(failures[0]).rstrip('.')})"
    return "miss the target even at the lightest load"


def _closest(outcome: Outcome) -> str:
    if closest := outcome.proven.get("winner"):
        p99 = closest.summary.p99_ms
        slowest = max(t.p99_ms or 0 for t in outcome.trials if t.candidate == outcome.winner)
        reached = f"a p99 of {number(p99.value)} ms ({bounds(p99)})"
        if p99.value is None:
            p50 = number(closest.summary.p50_ms.value)
            reached = f"a median of {p50} ms and too few replies for a p99"
        is_near = (p99.value or slowest) <= (outcome.p99_ms or 0)
        return (
            f"Nothing was shown to keep p99 within {outcome.p99_ms:g} ms. The closest is "
            f"{closest.candidate}, with {reached} at {closest.load}. "
            + ("Raise --budget for a tighter bound." if is_near else "Raise --p99.")
        )
    if over_cap := [trial for trial in outcome.trials if trial.too_large and trial.memory_mib]:
        least = min(over_cap, key=lambda trial: trial.memory_mib or 0)
        return (
            f"Nothing fits in {outcome.max_memory_mib:,.0f} MiB. The closest is {least.candidate}, "
            f"with {least.memory_mib:,.0f} MiB. Raise --max-memory."
        )
    return f"Every candidate failed. With the current settings: {outcome.trials[0].failure}"


def _short(failure: str) -> str:
    """Shorten a failure, which may be a traceback, to its first and last lines."""
    first, *rest = failure.strip().splitlines()
    return f"{first} {rest[-1].strip()}"[:300] if rest else first[:300]
