"""The steps of `servekit tune`: start or resume a search, validate its winner, and save."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Literal

import psutil

from servekit.bench.analysis.stats import paired_ratio
from servekit.bench.load.payloads import choose_files, image_sizes
from servekit.bench.load.replies import ReplyKind
from servekit.bench.report import saving
from servekit.bench.report.folder import REPORT_FILE, make_folder, set_aside
from servekit.common.digests import digest
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.common.locks import locked
from servekit.common.project import Project
from servekit.server.config.settings import Settings
from servekit.tuning import report, text
from servekit.tuning.outcome import OUTCOME_FILE, Outcome, Validated
from servekit.tuning.queue_size import queue_size
from servekit.tuning.search import Search
from servekit.tuning.server_pool import CandidateFailed, ServerPool
from servekit.tuning.state import SearchState
from servekit.tuning.trial_runner import Objective, TrialRunner
from servekit.tuning.tuned_model import TunedModel
from servekit.tuning.validation import OutOfBudget, Side, Validation

# The search's share of the budget. A p99 takes longer to validate.
_SEARCH_SHARE, _P99_SEARCH_SHARE = 0.65, 0.5
_VALIDATION_EXTRA_SECONDS = 25  # much of a run's cost does not shrink with the budget
_BUSY_PERCENT = 25
_ALREADY_TUNING = "Another `servekit tune` is running in this folder. Wait for it to finish."
_ROLES: tuple[Literal["winner", "current"], ...] = ("winner", "current")


@dataclass
class Tuner:
    project: Project
    tuned: TunedModel
    objective: Objective
    images: Path | None
    wait_seconds: float | None
    on_step: Callable[[str, float], None]  # takes a line about a step, and the seconds spent so far
    expect: ReplyKind | None = None

    def run(self, out: Path | None, restart: bool = False) -> tuple[Outcome, Path]:
        """Returns the outcome, and the folder that it is saved in."""
        work = self.project.state / "tune" / self.tuned.archive.name
        path = work / f"{self._resume_key()}.json"
        if out:
            make_folder(out)
        work.mkdir(parents=True, exist_ok=True)
        with (
            locked(work.parent / ".lock", _ALREADY_TUNING),  # two tuners would slow each other
            ServerPool(self.project, self.tuned, work, self.images, expect=self.expect) as pool,
        ):
            state = SearchState() if restart else SearchState.read(path)
            self._runner = TrialRunner(pool, self.objective, state, path, self.on_step)
            if state.trials:
                self._runner.say(f"Resuming with {len(state.trials)} trials")
            busy = psutil.cpu_percent(0.3)
            try:
                validation, sides = self._search_and_validate(state.seed)
            except KeyboardInterrupt:
                raise UserError(
                    f"Interrupted. The same command resumes with the {len(state.trials)} trials "
                    "so far."
                ) from None
            folder = make_folder(out, f"tune-{self.tuned.archive.name}")
            outcome = self._conclude(validation, sides, folder)
            if busy > _BUSY_PERCENT:
                outcome.warnings.append(
                    f"The machine was {busy:.0f}% busy before tuning began, which may have changed "
                    "the winner. Tune again when the machine is idle."
                )
            replace_file(folder / OUTCOME_FILE, outcome.model_dump_json(indent=2).encode())
            replace_file(folder / REPORT_FILE, report.render(outcome).encode())
            path.unlink()
        return outcome, folder

    def _search_and_validate(self, seed: int) -> tuple[Validation, list[Side]]:
        runner, current = self._runner, self.tuned.current
        record, budget = self.tuned.record, self.objective.budget_seconds
        validation = Validation(runner, record.networks if record else ())
        if not runner.trials:
            runner.measure(current, 0)
        if (reserve := validation.time_to_reserve(current)) > 1.5 * runner.left:
            raise OutOfBudget(runner.spent + 2 * reserve)
        share = _P99_SEARCH_SHARE if self.objective.p99_ms else _SEARCH_SHARE
        seconds = min(share * budget - _VALIDATION_EXTRA_SECONDS, budget - reserve)
        search = Search(
            runner, self.tuned.space, current, seconds, random.Random(seed), budget - reserve
        )
        while winner := search.find_winner():
            alone = winner == current or any(t.failure for t in runner.trials_of(current))
            runner.say(f"Validating {winner}" + ("" if alone else " against the current settings"))
            try:
                return validation, validation.run([winner] if alone else [winner, current])
            except CandidateFailed as failure:
                runner.record_failure(failure)
        return validation, []

    def _conclude(self, validation: Validation, sides: list[Side], folder: Path) -> Outcome:
        outcome = Outcome(
            model=self.tuned.archive.name,
            hardware=self.tuned.hardware,
            p99_ms=self.objective.p99_ms,
            max_memory_mib=self.objective.max_memory_mib,
            seconds=self._runner.spent,
            verdict="missed",
            current=self.tuned.current,
            winner=sides[0].candidate if sides else None,
            trials=list(self._runner.trials),
        )
        if warning := text.untried(self.tuned.space, outcome.trials):
            outcome.warnings.append(warning)
        if (record := self.tuned.record) and not self.tuned.hardware.gpus:
            outcome.may_use_int8 = any(
                e.tuned.precision != "int8" for e in record.networks.values()
            )
        set_aside(folder, OUTCOME_FILE, REPORT_FILE, *_ROLES)
        for role, side in zip(_ROLES, sides, strict=False):
            result = validation.result(side)
            saving.save(make_folder(folder / role), result, side.runs)
            outcome.proven[role] = Validated(
                candidate=side.candidate,
                load=side.load,
                rounds=len(side.runs),
                summary=result.summary,
                goal=next(iter(result.goals), None),
                memory_mib=side.memory_mib,
                time_ms=side.breakdown.mean_ms(),
            )
            outcome.warnings += [each for each in result.warnings if each not in outcome.warnings]
        if sides:
            self._set_verdict(outcome, validation, *sides)
        return outcome

    def _set_verdict(
        self, outcome: Outcome, validation: Validation, winner: Side, current: Side | None = None
    ) -> None:
        if current and not validation.never_meets_target(current):
            outcome.gain = paired_ratio(winner.scores, current.scores)
            is_better = (outcome.gain.low or 0) > 1
        else:  # the current settings won, failed, or miss the target at any load
            is_better = winner.candidate != self.tuned.current
        if is_better and validation.meets_target(winner):
            outcome.verdict, outcome.queue_size = "better", self._queue_size(winner)
            outcome.settings = self.tuned.keys_for(winner.candidate, outcome.queue_size)
        elif validation.meets_target(winner) or (current and validation.meets_target(current)):
            outcome.verdict, outcome.queue_size = "no gain", self._queue_size(current or winner)

    def _queue_size(self, side: Side) -> int:
        assert side.served
        wait = self.wait_seconds and max(self.wait_seconds, (self.objective.p99_ms or 0) / 1000)
        request_bytes = mean(image_sizes(side.served.target))
        vmargs = Settings.read(self.project.config).properties.get("vmargs", "")
        return queue_size(side.candidate, mean(side.capacities), wait, request_bytes, vmargs)

    def _resume_key(self) -> str:
        """A digest of everything that must match for a search to resume. The budget may differ."""
        archive = self.tuned.archive
        sizes = sorted(choose_files(self.images).values()) if self.images else None
        built = archive.version if archive.record else archive.path.stat().st_mtime
        limits = self.objective.p99_ms, self.objective.max_memory_mib
        facts = [built, self.tuned.current, self.tuned.hardware, limits, sizes]
        return digest([*facts, self.expect] if self.expect else facts)[:12]
