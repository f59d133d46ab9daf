"""The steps of `servekit bench` and `servekit compare`: find the models, measure, and save."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from servekit.bench.analysis.comparison import Comparison, compare
from servekit.bench.analysis.goals import judge_loads, model_goals
from servekit.bench.analysis.result import RESULT_FILE, Result, read_result
from servekit.bench.load import rate_search, targets
from servekit.bench.load.plan import Load, Target
from servekit.bench.load.replies import ReplyKind
from servekit.bench.load.session import Aborted, Session
from servekit.bench.load.traffic_file import Demand
from servekit.bench.report.folder import make_folder, set_aside
from servekit.bench.report.saving import COMPARISON_FILE, save
from servekit.bench.report.text import brief
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.server.process import Server

OnRun = Callable[[str], None]  # takes a line about each finished run


class Compared(NamedTuple):
    a: Result
    b: Result
    comparison: Comparison
    folder: Path | None


@dataclass(frozen=True)
class Benchmark:
    """Measures served models, with the options that both commands have."""

    runs: int
    seconds: float
    warm_up: float
    timeout: float
    images: Path | None
    files_per_request: int
    expect: ReplyKind | None
    out: Path | None
    progress: Callable[[int], AbstractContextManager[OnRun]]  # takes the expected count of runs

    def measure(self, target: Target, loads: list[Load], p99: float | None) -> tuple[Result, Path]:
        """Run each load, or with none search for the highest rate within `p99` ms."""
        target, found = self._prepare(target), None
        folder = make_folder(self.out, target.model)
        total = self.runs * len(loads) or rate_search.expected_runs(self.runs)
        with self.progress(total) as on_run, suppress(Aborted):
            session = self._session([target], on_run)
            if p99 and not loads:
                found = rate_search.find_rate(session.run, p99, self.seconds, self.runs)
            else:
                self._interleave([(session, load) for load in loads])
        result = session.result(found.load if found else (loads or [session.runs[-1].load])[-1])
        result.goals = [found.goal] if found else []
        if loads:
            judge_loads(result, session.runs, p99)
        save(folder, result, session.runs)
        return result, folder

    def measure_traffic(
        self, located: Target, demands: Sequence[Demand], server: Server | None = None
    ) -> tuple[Result, Path]:
        """Send every model its own rate at once, and judge each by its target."""
        located.files_per_request = self.files_per_request
        mix = targets.prepare_mix(located, demands, self.images, self.timeout, self.expect, server)
        folder = make_folder(self.out, "traffic")
        load = Load(mode="rate", amount=sum(each.rate for each in demands))
        with self.progress(self.runs) as on_run, suppress(Aborted):
            session = self._session(mix, on_run)
            self._interleave([(session, load)])
        result = session.result(load)
        result.goals = model_goals(mix, session.runs)
        save(folder, result, session.runs)
        return result, folder

    def compare(self, a: Target, b: Target, load: Load) -> Compared:
        """Measure A and B in paired runs, and save both results and their comparison."""
        a, b = self._prepare(a), self._prepare(b)
        folder = make_folder(self.out, "compare")
        with self.progress(2 * self.runs) as on_run, suppress(Aborted):
            sessions = [self._session([a], on_run, "A, "), self._session([b], on_run, "B, ")]
            self._interleave([(session, load) for session in sessions])
        results = [session.result(load) for session in sessions]
        for side, session, result in zip("ab", sessions, results, strict=True):
            save(make_folder(folder / side), result, session.runs)
        for side, result in zip("AB", results, strict=True):
            if result.failure:
                raise UserError(f"{side}: {result.failure} The runs so far are in {folder}.")
        return _compare_and_save(results[0], results[1], folder, paired=True)

    def _interleave(self, pairs: list[tuple[Session, Load]]) -> None:
        """Shuffle each round against drift. Stopping early at a lead would find false leads."""
        for _ in range(self.runs):
            for session, load in random.sample(pairs, len(pairs)):
                session.run(load)

    def _prepare(self, target: Target) -> Target:
        target.files_per_request = self.files_per_request
        return targets.prepare(target, self.images, self.timeout, self.expect)

    def _session(self, mix: list[Target], on_run: OnRun, label: str = "") -> Session:
        return Session(
            mix, self.seconds, self.warm_up, self.timeout, lambda run: on_run(label + brief(run))
        )


def compare_if_saved(a: str, b: str, out: Path | None) -> Compared | None:
    """Compare two saved results. Returns None if neither A nor B names a saved result."""
    if _is_saved(a) != _is_saved(b):
        saved, other = (a, b) if _is_saved(a) else (b, a)
        raise UserError(
            f"{saved} is a saved result, and {other} is not. Name two results, or two URLs or "
            "served models."
        )
    if not _is_saved(a):
        return None
    results = read_result(Path(a)), read_result(Path(b))
    return _compare_and_save(*results, out and make_folder(out), paired=False)


def _is_saved(side: str) -> bool:
    return side.lower().endswith(".json") or Path(side, RESULT_FILE).is_file()


def _compare_and_save(a: Result, b: Result, folder: Path | None, paired: bool) -> Compared:
    comparison = compare(a, b, paired)
    if folder:
        set_aside(folder, COMPARISON_FILE)
        replace_file(folder / COMPARISON_FILE, comparison.model_dump_json(indent=2).encode())
    return Compared(a, b, comparison, folder)
