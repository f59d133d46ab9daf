"""How far two versions' answers to the same inputs agree, and where they differ."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from servekit.common.intervals import mean_share
from servekit.tasks.base import Task
from servekit.tasks.registry import ANY_JSON

_SHOWN = 3
_LONGEST_DESCRIPTION = 60
_LEAST_SHIFT = 0.005


class Pair(NamedTuple):
    name: str
    live: Any
    new: Any
    error: str | None = None  # of the new version, in place of its result


class Agreement:
    def __init__(self, task: Task, pairs: Sequence[Pair]) -> None:
        self.task, self._pairs = task, pairs
        self._valid = [each for each in pairs if self._task_for(each) is task and not each.error]
        self._shares = [
            0 if e.error else max(0, self._task_for(e).agreement(e.live, e.new)) for e in pairs
        ]
        self.share = mean_share(self._shares)

    def lines(self) -> Iterator[str]:
        yield f"  agreement   {self.share.describe('.1%')}, {self.task.agreement_means}"
        yield from self._scores()
        yield from self._flags()
        for share, pair in sorted(zip(self._shares, self._pairs, strict=True), key=lambda e: e[0])[
            :_SHOWN
        ]:
            if share < 0.9995:
                yield f"  differs     {pair.name} ({share:.1%})"
                yield from self._first_difference(pair)

    def _task_for(self, pair: Pair) -> Task:
        return self.task if all(map(self.task.is_valid, (pair.live, pair.new))) else ANY_JSON

    def _scores(self) -> Iterator[str]:
        by_name = {e.name: own for e in self._valid if (own := self.task.shifts(e.live, e.new))}
        largest = {n: max(own, key=lambda e: abs(e.new - e.live)) for n, own in by_name.items()}
        for name, shift in sorted(largest.items(), key=lambda e: -abs(e[1].new - e[1].live))[
            :_SHOWN
        ]:
            if abs(shift.new - shift.live) >= _LEAST_SHIFT:
                yield f"  shift       {shift.label} {shift.live:.2f} to {shift.new:.2f}, on {name}"
        for bound in sorted(self.task.thresholds):
            over = sum(any(e.live >= bound for e in own) for own in by_name.values())
            fell = sum(any(e.live >= bound > e.new for e in own) for own in by_name.values())
            rose = sum(any(e.new >= bound > e.live for e in own) for own in by_name.values())
            if fell or rose:
                counts = f"{fell:,} of {over:,} fell below it, and {rose:,} rose to it"
                yield f"  crossing    {bound:g}: {counts}"

    def _flags(self) -> Iterator[str]:
        raised, lost, gained = Counter[str](), Counter[str](), Counter[str]()
        for pair in self._valid:
            live, new = (set(self.task.flags(each)) for each in (pair.live, pair.new))
            for counts, flags in ((raised, live), (lost, live - new), (gained, new - live)):
                counts.update(flags)
        for flag in sorted(lost + gained):
            change = f"{lost[flag]:,} of {raised[flag]:,} lost it, and {gained[flag]:,} gained it"
            yield f"  flag        {flag}: {change}"

    def _first_difference(self, pair: Pair) -> Iterator[str]:
        def described(result: Any) -> list[str]:
            return [*(self.task if self.task.is_valid(result) else ANY_JSON).describe(result), ""]

        lines = zip(
            described(pair.live), [pair.error] if pair.error else described(pair.new), strict=False
        )
        differing = next((each for each in lines if each[0] != each[1]), ())
        for name, line in zip(("live", "new"), differing, strict=False):
            yield f"    {name:<9} {line.strip()[:_LONGEST_DESCRIPTION] or '(nothing more)'}"
