"""Choosing a winner from noisy trials: screen many candidates once, then retest a shortlist.

Each step depends only on the trials so far, so an interrupted search can resume.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, variance

from servekit.tuning.space import Candidate, Layout, Space
from servekit.tuning.trial_runner import TrialRunner

# Shares of the search's time, by which each stage must end.
_LAYOUTS_END, _SCREENING_END = 0.45, 0.7
# Shares of the best score.
_CLEAR_LOSER, _CONTENDER, _EQUAL = 0.7, 0.8, 0.975
_SAME_MEMORY = 1.1
_SHORTLIST_SIZE, _ROUNDS = 5, 10
_STANDARD_ERRORS = 1.5  # retesting drops a candidate this far below _EQUAL
_MAX_BATCH_SECONDS = 2
_FIRST_CANDIDATES = 4  # the two likeliest layouts, with and without batching


@dataclass
class Search:
    runner: TrialRunner
    space: Space
    current: Candidate
    seconds: float  # the search's share of the budget
    rng: random.Random
    most_seconds: float = 0  # all but the least validation, for the first candidates

    def find_winner(self) -> Candidate | None:
        """Returns None if no candidate works. The first trial must be of the current settings."""
        if not any(trial.round for trial in self.runner.trials):
            self._screen_layouts()
            self._climb()
        scores = self._retest()
        best = max(scores.values(), default=0)
        equals = [each for each, score in scores.items() if score >= _EQUAL * best]
        return self._cheapest(equals) if equals else None

    def _screen_layouts(self) -> None:
        """Try each layout with and without batching. A short budget covers only the likeliest."""
        capacity, size = self.runner.trials[0].capacity or math.inf, 8
        while size > 2 and size * self.current.workers > _MAX_BATCH_SECONDS * capacity:
            size //= 2
        layouts = self.space.layouts
        pairs = [layouts[start : start + 2] for start in range(0, len(layouts), 2)]
        candidates = [Candidate.of(each, n) for pair in pairs for n in (1, size) for each in pair]
        if len(self.runner.trials) == 1:  # batching is tried both ways, whatever the budget
            is_batched = self.current.batch_size > 1
            self.runner.measure(next(e for e in candidates if (e.batch_size > 1) != is_batched), 0)
        self._screen(candidates, _LAYOUTS_END * self.seconds)
        self._screen(candidates[:_FIRST_CANDIDATES], self.most_seconds)
        for each in sorted(candidates, key=lambda each: each.workers):
            if not self._screened():
                self._screen([each], self.seconds)

    def _climb(self) -> None:
        """Hill climbing: try the best candidate's neighbours, until none is left to try."""
        while ranked := list(self._screened()):
            if not self._screen(self.space.neighbours(ranked[0]), _SCREENING_END * self.seconds):
                return

    def _screen(self, wanted: Sequence[Candidate], deadline: float) -> bool:
        """Try as many as fit in time, shuffled against drift. Returns whether any was tried."""
        chosen, end, count = [], self.runner.spent, len(self.runner.trials)
        for candidate in filter(self._is_worth_a_trial, wanted):
            if end + self.runner.cost(candidate) <= deadline:
                chosen.append(candidate)
                end += self.runner.cost(candidate)
        for candidate in self.rng.sample(chosen, len(chosen)):
            fits = self.runner.spent + self.runner.cost(candidate) <= deadline
            if fits and self._is_worth_a_trial(candidate):
                self.runner.measure(candidate, 0)
                self.runner.keep([self.current, *self._shortlist()])
        return len(self.runner.trials) > count

    def _is_worth_a_trial(self, candidate: Candidate) -> bool:
        for trial in self.runner.trials:
            tried = trial.candidate
            is_no_smaller = tried.batch_size <= candidate.batch_size
            cannot_fit = trial.too_large and tried.layout == candidate.layout and is_no_smaller
            if tried == candidate or cannot_fit:
                return False
        return not self._is_clear_loser(candidate.layout)

    def _is_clear_loser(self, layout: Layout) -> bool:
        """Whether the layout is far behind another at every batch size that it was tried with."""
        scores = self._screened()
        shares = [
            score / max(scores[rival] for rival in scores if rival.batch_size == each.batch_size)
            for each, score in scores.items()
            if each.layout == layout
        ]
        return bool(shares) and max(shares) < _CLEAR_LOSER

    def _screened(self) -> dict[Candidate, float]:
        """The screening scores of the candidates that never failed, best first."""
        failed = {trial.candidate for trial in self.runner.trials if trial.failure}
        trials = sorted(self.runner.trials, key=lambda trial: -trial.score)
        return {t.candidate: t.score for t in trials if not t.round and t.candidate not in failed}

    def _shortlist(self) -> list[Candidate]:
        scores = self._screened()
        best = max(scores.values(), default=0)
        contenders = [each for each, score in scores.items() if score >= _CONTENDER * best]
        top, rest = contenders[: _SHORTLIST_SIZE - 1], contenders[_SHORTLIST_SIZE - 1 :]
        return [*top, self._cheapest(rest)] if rest else top

    def _retest(self) -> dict[Candidate, float]:
        """Score the shortlist on new, interleaved rounds alone, since screening picks the lucky."""
        scores = {each: self._screened()[each] for each in self._shortlist()}
        for number in range(1, _ROUNDS + 1):
            done = {trial.candidate for trial in self.runner.trials if trial.round == number}
            waiting = [each for each in scores if each not in done]
            cost = sum(map(self.runner.cost, waiting))
            if self.runner.spent + cost > self.seconds:
                # A candidate that replaced a failed one on the shortlist may have missed rounds.
                if not done & scores.keys():
                    break
                scores, waiting = {each: scores[each] for each in scores if each in done}, []
            elif len(scores) < 2:
                break
            for candidate in self.rng.sample(waiting, len(waiting)):
                self.runner.measure(candidate, number)
            left = [each for each in scores if each in self._screened()]
            scores = {each: math.exp(mean(self._log_scores(each, number))) for each in left}
            if not scores:
                return self._retest()  # among the next best
            least = self._share_to_stay(list(scores), number) * max(scores.values())
            scores = {each: score for each, score in scores.items() if score >= least}
        return scores

    def _share_to_stay(self, shortlist: Sequence[Candidate], rounds: int) -> float:
        """The share of the best score that stays on the shortlist. More noise lowers it."""
        if rounds < 2:
            return _CLEAR_LOSER
        noise = mean(variance(self._log_scores(each, rounds)) for each in shortlist)
        return _EQUAL * math.exp(-_STANDARD_ERRORS * math.sqrt(2 * noise / rounds))

    def _log_scores(self, candidate: Candidate, rounds: int) -> list[float]:
        trials = [trial for trial in self.runner.trials if trial.candidate == candidate]
        return [math.log(trial.score) for trial in trials if 0 < trial.round <= rounds]

    def _cheapest(self, candidates: Sequence[Candidate]) -> Candidate:
        """The candidate with the least memory, and then the shortest delay and smallest batch."""
        memory = {t.candidate: t.memory_mib or 0 for t in self.runner.trials if not t.round}
        least = min(memory[each] for each in candidates)
        small = [each for each in candidates if memory[each] <= _SAME_MEMORY * least]
        return min(small, key=lambda each: (each.delay_ms, each.batch_size, memory[each]))
