"""What the fleet benchmark has measured, as it is saved and drawn."""

import statistics
from pathlib import Path
from typing import Literal

from matplotlib.figure import Figure
from pydantic import BaseModel

from servekit.bench.analysis.stats import mean_interval
from servekit.bench.report import plots
from servekit.bench.report.text import bounds, number
from servekit.common.intervals import Interval

_GREY = "#8a94a0"


def interval(figure: Interval) -> str:
    return f"{number(figure.value)} ({bounds(figure)})"


class Contestant(BaseModel):
    awake: int  # the models that fit in the budget at once
    start_seconds: float | None = None
    wake_ms: list[float]
    zipf_rates: list[float] = []  # right answers a second, in each run
    zipf_failed: float = 0  # the share of requests
    peak_mib: float = 0


class Results(BaseModel):
    format: Literal[1] = 1
    title: str
    contestants: dict[str, Contestant] = {}
    figures: dict[str, list[str]] = {}  # the lines that each part printed

    def draw(self, path: Path) -> None:
        figure = Figure(figsize=(10, 2.6), layout="constrained")
        figure.suptitle(self.title)
        names, each = list(self.contestants), self.contestants.values()
        panels: dict[str, list[list[float]]] = {
            "Models awake at once": [[one.awake] for one in each],
            "First request to a sleeping model, ms": [one.wake_ms for one in each],
            "Answers a second, Zipf traffic": [one.zipf_rates for one in each],
        }
        colours = [plots.BLUE if name == "servekit" else _GREY for name in names]
        rows = figure.subplots(1, len(panels), sharey=True)
        for axes, (title, values) in zip(rows, panels.items(), strict=True):
            means = [statistics.mean(runs) for runs in values]
            highs = [mean_interval(runs).high for runs in values]
            errors = [(high or mean) - mean for high, mean in zip(highs, means, strict=True)]
            bars = axes.barh(names, means, xerr=errors, color=colours)
            labels = [f"{mean:,.0f}" for mean in means]
            for place, one in enumerate(each):
                if axes is rows[-1] and one.zipf_failed:
                    labels[place] += f"\n{one.zipf_failed:.0%} refused"
            axes.bar_label(bars, labels, padding=4)
            axes.set_title(title, fontsize=10)
            axes.margins(x=0.4)
            axes.set_xticks([])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        rows[0].invert_yaxis()
        figure.savefig(path, dpi=110)
