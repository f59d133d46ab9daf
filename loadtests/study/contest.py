"""Filling one table: a short search for each contestant, and then interleaved rounds."""

import random
from collections.abc import Callable

from loadtests.study.arena import Arena
from loadtests.study.checking import Unfit, score
from loadtests.study.contestants import CONTESTANTS, Contestant
from loadtests.study.design import Design, Table
from loadtests.study.environments import NotInstalled
from loadtests.study.notebook import Entry, Notebook, Round, Trial
from servekit.bench.tuning.space import Candidate
from servekit.bench.wording import number

_DELAY_MS = 8  # long enough for a queue between processes to fill a batch
_MIN_TRIAL = 32
_TRIAL_SEED = 1000  # the rounds count from 0, so they see other images


def entrants(design: Design, table: Table) -> list[Contestant]:
    return [CONTESTANTS[key] for key in design.contestants if table in CONTESTANTS[key].tables]


class Contest:
    def __init__(self, arena: Arena, notebook: Notebook, on_step: Callable[[str], None]) -> None:
        self._arena, self._notebook, self._on_step = arena, notebook, on_step
        self._design, self._table = arena.design, arena.table
        self._burst = self._design.burst_in(self._table)
        self._trial_size = min(self._burst, max(_MIN_TRIAL, self._burst // 2))

    def run(self) -> None:
        entries = {each: self._entry(each) for each in entrants(self._design, self._table)}
        for index in range(self._design.rounds):
            if not self._notebook.has_round(self._table, index):
                self._notebook.save_round(self._table, index, self._round(entries, index))

    def _entry(self, contestant: Contestant) -> Entry:
        """One that was out gets another chance, unless the rounds have begun without it."""
        entry = self._notebook.entry(self._table, contestant.key)
        if entry and (entry.setting or self._notebook.has_round(self._table, 0)):
            return entry
        entry = Entry()
        try:
            self._search(contestant, entry)
        except NotInstalled as reason:
            entry.skipped = str(reason)
        except Unfit as reason:
            entry.failed = str(reason)
        self._notebook.save_entry(self._table, contestant.key, entry)
        self._on_step(f"{contestant.name}: {entry.skipped or entry.failed or entry.setting}")
        return entry

    def _search(self, contestant: Contestant, entry: Entry) -> None:
        """Each layout at the likeliest batch size, and then the other sizes on the best of them."""

        def best() -> Trial:
            return max(entry.trials, key=lambda trial: trial.throughput)

        def attempt(setting: Candidate) -> None:
            entry.trials.append(self._trial(contestant, setting))
            self._arena.keep(contestant, best().setting)

        accelerated = self._table == "accelerator"
        likeliest, *others = contestant.batch_sizes(accelerated)
        for layout in dict.fromkeys(contestant.layouts(self._design.hardware.cores, accelerated)):
            attempt(Candidate.of(layout, likeliest, _DELAY_MS))
        for size in others:
            if size * best().setting.workers <= self._trial_size:
                attempt(Candidate.of(best().setting.layout, size, _DELAY_MS))
        if problem := best().problem:
            raise Unfit(problem)
        with self._arena.awake(contestant, best().setting) as running:
            entry.target, entry.read_back = running.target, running.settings
            if running.target and self._table == "as-is" and self._arena.photos.truths:
                entry.right = score(running.target, self._arena.photos)
        entry.setting = best().setting

    def _trial(self, contestant: Contestant, setting: Candidate) -> Trial:
        try:
            with self._arena.awake(contestant, setting) as running:
                run, running.is_warm = running.burst(self._trial_size, _TRIAL_SEED), True
        except Unfit as reason:
            return Trial(setting=setting, problem=str(reason))
        return Trial(setting=setting, throughput=run.throughput)

    def _round(self, entries: dict[Contestant, Entry], index: int) -> Round:
        """Saved whole or not at all, since its runs are compared as neighbours in time."""
        done = Round()
        for contestant in random.sample(list(entries), len(entries)):
            entry = entries[contestant]
            if entry.setting is None or entry.failed:
                continue
            try:
                with self._arena.awake(contestant, entry.setting) as running:
                    if not running.is_warm:
                        running.burst(self._trial_size, _TRIAL_SEED)
                        running.is_warm = True
                    done.runs[contestant.key] = run = running.burst(self._burst, index)
                    done.memory_mib[contestant.key] = running.memory_mib()
                outcome = f"{number(run.throughput)} images/s"
            except (Unfit, NotInstalled) as reason:
                outcome = entry.failed = f"In round {index + 1}: {reason}"
                self._notebook.save_entry(self._table, contestant.key, entry)
            self._on_step(f"round {index + 1}, {contestant.name}: {outcome}")
        return done
