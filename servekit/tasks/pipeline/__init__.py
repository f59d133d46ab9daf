"""A pipeline's verdict: the flags that an image raised, and each step's result."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from PIL.Image import Image

from servekit.common.errors import UserError
from servekit.common.input_files import VISUAL_SUFFIXES, image_files
from servekit.common.intervals import Interval
from servekit.common.loaded_archive import LoadedArchive
from servekit.runtime.record import Limits, Record
from servekit.runtime.steps.conditions import findings_in
from servekit.tasks.base import Evaluation, Progress, Task, answer_all
from servekit.tasks.detector.drawing import draw_boxes
from servekit.tasks.detector.scoring import Box
from servekit.tasks.frames import frames_in, when
from servekit.tasks.pipeline import scoring
from servekit.tasks.registry import ANY_JSON, task_of
from servekit.tasks.score_shifts import Shift


class Verdict(Task):
    name = "pipeline"
    agreement_means = "the share of files with the same flags, times their steps' mean agreement"

    def __init__(self, record: Record | None = None) -> None:
        self._steps = record.steps if record else {}
        self._members = record.members if record else {}
        flags = record.flags.values() if record else ()
        self._conditions = [*flags, *(each.when for each in self._steps.values() if each.when)]

    def of(self, record: Record) -> Task:
        return Verdict(record)

    @property
    def thresholds(self) -> set[float]:
        tests = [test for each in self._conditions for test in each.tests()]
        bounds = (bound for each in tests for bound in (each.min_score, each.max_score))
        return super().thresholds | set(filter(None, bounds))

    def flags(self, result: Any) -> list[str]:
        return list(result["flags"])

    def shifts(self, a: Any, b: Any) -> list[Shift]:
        return [
            each._replace(label=f"{name}: {each.label}")
            for name in a["steps"].keys() & b["steps"].keys()
            for x, y in zip(*(self._results(name, e["steps"][name]) for e in (a, b)), strict=False)
            if x is not None and y is not None
            for each in self._task(name, x).shifts(x, y)
        ]

    def check(self, result: Any) -> bool:
        flags, steps = result["flags"], result["steps"]
        return (
            isinstance(steps, dict)
            and isinstance(flags, list)
            and all(isinstance(e, str) for e in flags)
        )

    def recognises(self, result: Any) -> bool:
        return self.is_valid(result)

    def describe(self, result: Any) -> list[str]:
        lines = [f"flags: {', '.join(result['flags']) or 'none'}"]
        for flag in result["flags"]:
            raising = [each for each in frames_in(result) if flag in each.get("flags", ())]
            lines += [f"  {flag}: first{when(each)[1:]}" for each in raising[:1]]
        for name, own in result["steps"].items():
            if own is None or not (results := self._results(name, own)):
                lines.append(f"{name}: {'did not run' if own is None else 'no crops'}")
                continue
            for number, each in enumerate(results, 1):
                lines.append(f"{name}, crop {number}:" if self._has_crops(name) else f"{name}:")
                described = self._task(name, each).describe(each) if each else ["did not run"]
                lines += [f"  {line}" for line in described]
        return lines

    def draw(
        self, data: bytes, result: Any, options: Mapping[str, object], limits: Limits
    ) -> Iterator[tuple[str, Image]]:
        """Every detector's boxes on one picture, and each other step's own pictures."""
        steps = {name: own for name, own in result["steps"].items() if own is not None}
        boxes = []
        for name, own in ((n, own) for n, own in steps.items() if not self._has_crops(n)):
            if (task := self._task(name, own)).name == "ocr":
                pictures = task.draw(data, own, {}, limits)
                yield from ((f".{name}{suffix}", each) for suffix, each in pictures)
            crops = [n for n in steps if n in self._steps and self._steps[n].crops == name]
            for index, (label, score, box) in enumerate(findings_in(own) or ()):
                words = [self._caption(each, steps[each][index]) for each in crops if box]
                boxes += [Box(": ".join([label, *words]), score, list(box))] if box else []
        yield "", draw_boxes(data, boxes, limits)

    def evaluate(self, model: LoadedArchive, folder: Path, progress: Progress) -> Evaluation:
        paths = image_files(folder, VISUAL_SUFFIXES)
        results, failures = answer_all(model, paths, progress)
        evaluation = Evaluation(len(paths), {}, ".1%", failures)
        flags = {path: results[path]["flags"] if path in results else None for path in paths}
        evaluation.scores = scoring.flag_scores(
            folder, list(model.record.flags), flags, evaluation.warnings.append
        )
        evaluation.table = scoring.cascade_table(model, list(results), progress)
        if not (evaluation.scores or evaluation.table):
            raise UserError(
                f"No image in {folder} is labelled with a flag. Put each in a subfolder named for "
                "its flag, or `none`, or list the flags in labels.tsv."
            )
        return evaluation

    def agreement(self, a: Any, b: Any) -> float:
        shares = [
            self._step_agreement(name, a["steps"][name], b["steps"][name])
            for name in a["steps"].keys() & b["steps"].keys()
        ]
        return (set(a["flags"]) == set(b["flags"])) * mean(shares or [1])

    def score(
        self, folder: Path, labels: list[str], results: Mapping[Path, Any]
    ) -> dict[str, Interval]:
        flags = {path: each and each["flags"] for path, each in results.items()}
        return scoring.flag_scores(folder, [], flags, lambda _: None)

    def _step_agreement(self, name: str, a: Any, b: Any) -> float:
        if a is None or b is None:
            return float(a is b)
        ours, theirs = self._results(name, a), self._results(name, b)
        shares = [
            (task if (task := self._task(name, x)).is_valid(y) else ANY_JSON).agreement(x, y)
            for x, y in zip(ours, theirs, strict=False)
        ]
        return sum(shares) / max(len(ours), len(theirs)) if ours or theirs else 1

    def _has_crops(self, name: str) -> bool:
        return name in self._steps and bool(self._steps[name].crops)

    def _results(self, name: str, own: Any) -> list[Any]:
        return own if self._has_crops(name) and isinstance(own, list) else [own]

    def _task(self, name: str, result: Any) -> Task:
        task = task_of(
            self._members[self._steps[name].model] if name in self._steps else None, result
        )
        return task if task.is_valid(result) else ANY_JSON

    def _caption(self, name: str, result: Any) -> str:
        found = findings_in(result)
        return found[0].label if found else self._task(name, result).describe(result)[0][:30]


TASK = Verdict()
