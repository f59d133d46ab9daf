"""Writing study.md, report.html, each table's chart, and each row's own load test report."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loadtests.study import text
from loadtests.study.design import Design, Table
from loadtests.study.results import Row, TableResult, read_table
from loadtests.study.store import MARKDOWN_FILE, ResultStore, StudyInfo
from servekit.bench.analysis.assembly import assemble
from servekit.bench.analysis.result import RESULT_FILE
from servekit.bench.report import plots
from servekit.bench.report.folder import REPORT_FILE
from servekit.bench.report.page import render_page
from servekit.bench.report.saving import save
from servekit.bench.report.text import number
from servekit.common.files import replace_file

_COLOURS = {"servekit": plots.BLUE, "stock": plots.AMBER, "rival": "#8a94a0", "engine": "#c9dcf3"}
_CHART_FILE = "chart.png"


def write_report(store: ResultStore) -> list[TableResult]:
    """Report every table that has been started, finished or not."""
    folder, design = store.folder, store.info.design
    every = [read_table(store, table) for table in get_args(Table)]
    started = [each for each in every if each.rows or each.absent]
    charts = {}
    for result in started:
        if result.rows:
            axes = _chart(design, result)
            assert isinstance(axes.figure, Figure)
            axes.figure.savefig(folder / result.table / _CHART_FILE, dpi=110)
            charts[result.table] = plots.to_uri(axes)
        caveats = list(text.caveats(design, result.table))
        for row in result.rows if result.rounds == design.rounds else ():
            _save_row(folder / result.table / row.spec.key, row, caveats)
    replace_file(folder / MARKDOWN_FILE, markdown(store.info, started).encode())
    values = {"info": store.info, "tables": started, "charts": charts, "text": text}
    page = render_page("study.html.j2", Path(__file__).parent, **values)
    replace_file(folder / REPORT_FILE, page.encode())
    return started


def markdown(info: StudyInfo, tables: Sequence[TableResult]) -> str:
    parts = [f"# The architecture study: {info.design.model}", _escape(text.introduction(info))]
    for result in tables:
        parts.append(f"## {text.title(info.design, result.table)}")
        parts += [text.method(info.design, result), "\n".join(_table(result))]
        absences = [text.describe_absence(*pair) for pair in result.absent.items()]
        notes = [*absences, *result.warnings]
        parts.append("\n".join(f"- {_escape(note)}" for note in notes))
    return "\n\n".join(filter(None, [*parts, text.LEGEND])) + "\n"


def _table(result: TableResult) -> Iterator[str]:
    if columns := text.columns(result):
        yield f"| {' | '.join(columns)} |"
        yield "|---" * len(columns) + "|"
    for cells in zip(*columns.values(), strict=True):
        texts = [f"{value} ({interval})" if interval else value for value, interval in cells]
        yield f"| {' | '.join(texts)} |"


def _escape(prose: str) -> str:
    """A folder's name or a server's message must not be read as Markdown."""
    return re.sub(r"[\\`*_<>\[\]|&~]", r"\\\g<0>", " ".join(prose.split()))


def _chart(design: Design, result: TableResult) -> Axes:
    rows = result.rows[::-1]
    axes = plots.new_axes("images a second, with 95% intervals", "", 8, 1.1 + 0.3 * len(rows))
    for place, row in enumerate(rows):
        speed = row.throughput
        value = speed.value or 0
        high = speed.high or value
        axes.barh(place, value, 0.7, color=_COLOURS[row.spec.kind])
        axes.plot([speed.low or value, high], [place] * 2, color="#1c2430", linewidth=1.2)
        axes.annotate(number(value), (high, place), (5, -4), textcoords="offset points")
    axes.set_yticks(range(len(rows)), [row.spec.name for row in rows])
    axes.set_xlim(0, 1.07 * axes.get_xlim()[1])
    axes.grid(False)
    weights = ", random weights" if design.random_weights else ""
    axes.set_title(f"{text.title(design, result.table)}: {design.model}{weights}", loc="left")
    return axes


def _save_row(folder: Path, row: Row, caveats: list[str]) -> None:
    if (target := row.record.target) and not (folder / RESULT_FILE).exists():
        settings = {target.model: row.record.read_back or row.setting.model_dump()}
        result = assemble([target], dict(settings), row.runs, row.runs[0].load, warm_up=0)
        result.warnings[:0] = caveats
        save(folder, result, row.runs)
