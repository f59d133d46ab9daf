"""The tuning report and its plots."""

from collections.abc import Sequence
from pathlib import Path

from servekit.bench.analysis.breakdown import bottleneck
from servekit.bench.report import plots
from servekit.bench.report import text as bench_text
from servekit.bench.report.page import render_page
from servekit.bench.report.plots import Plot
from servekit.packaging.spec.model_edit import as_lines
from servekit.tuning import text
from servekit.tuning.outcome import Outcome
from servekit.tuning.state import Trial

_ROLE_COLOURS = {"others": "#8a94a0", "current": plots.AMBER, "winner": plots.GREEN}
_PART_COLOURS = {
    "queue": "#c8ced6",
    "decode": plots.AMBER,
    "model": plots.BLUE,
    "handler": "#7b4fa8",
    "reply": plots.GREEN,
}


def render(outcome: Outcome) -> str:
    measured = [trial for trial in outcome.trials if trial.throughput and trial.p99_ms]
    drawn = [_trials(outcome, measured)] if measured else []
    winner = outcome.proven.get("winner")
    return render_page(
        "report.html.j2",
        Path(__file__).parent,
        outcome=outcome,
        text=bench_text,
        tuning=text,
        settings=as_lines(outcome.settings),
        plots=[*drawn, _time(outcome)] if winner else drawn,
        bottleneck=winner and bottleneck(winner.time_ms, outcome.may_use_int8),
    )


def frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The Pareto frontier of (latency, throughput) pairs."""
    kept: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not kept or point[1] > kept[-1][1]:
            kept.append(point)
    return kept


def _trials(outcome: Outcome, trials: Sequence[Trial]) -> Plot:
    axes = plots.new_axes("p99 latency, ms", "images/s", width=10, height=4)
    points = [(trial.p99_ms or 0, trial.throughput or 0) for trial in trials]
    axes.plot(*zip(*frontier(points), strict=True), color=plots.BLUE, lw=1, label="frontier")
    roles = {outcome.current: "current", outcome.winner: "winner"}
    for role, colour in _ROLE_COLOURS.items():
        pairs = zip(trials, points, strict=True)
        if group := [p for trial, p in pairs if roles.get(trial.candidate, "others") == role]:
            axes.plot(*zip(*group, strict=True), "o", color=colour, label=role)
    if outcome.p99_ms:
        axes.axvline(outcome.p99_ms, color=plots.RED, ls="--", lw=1, label="target")
    plots.log_scale(axes, "x")
    axes.set_ylim(0, 1.1 * max(speed for _, speed in points))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    caption = (
        "Every trial of the search. Each is one short run, so the best trials look better than "
        "they are. Quote only the validation runs above."
    )
    return Plot(caption, plots.to_uri(axes), wide=True)


def _time(outcome: Outcome) -> Plot:
    axes = plots.new_axes("mean ms for a request", "", width=10, height=2)
    roles, starts = list(outcome.proven), [0.0] * len(outcome.proven)
    for part, colour in _PART_COLOURS.items():
        widths = [proven.time_ms.get(part, 0) for proven in outcome.proven.values()]
        if any(widths):
            axes.barh(roles, widths, 0.6, starts, color=colour, label=part)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.grid(False)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    caption = "Where the time goes. A request waits for its whole batch in every stage."
    if not outcome.p99_ms:
        caption += " The queue is long by design: this load keeps every worker busy."
    return Plot(caption, plots.to_uri(axes), wide=True)
