"""Scoring a pipeline: each flag against a labelled folder, and each cascade's thresholds."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean

from servekit.common.intervals import Interval, proportion
from servekit.common.loaded_archive import LoadedArchive
from servekit.runtime.clock import Clock
from servekit.runtime.handlers.base import Job
from servekit.runtime.messages import listed
from servekit.runtime.steps.conditions import Finding, findings_in
from servekit.runtime.steps.handler import PipelineHandler
from servekit.tasks.base import Progress
from servekit.tasks.datasets.labelled_images import fold, read_dataset

_NO_FLAG = "none"
_THRESHOLDS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def flag_scores(
    folder: Path,
    declared: Sequence[str],
    raised: Mapping[Path, Sequence[str] | None],
    warn: Callable[[str], None],
) -> dict[str, Interval]:
    """`raised` has None for a file that failed, which counts as wrong for every flag."""
    flags = list(dict.fromkeys([*declared, *(flag for e in raised.values() for flag in e or ())]))
    known = {fold(each) for each in (*flags, _NO_FLAG)}
    others = sorted(e.name for e in folder.glob("[!.]*/") if fold(e.name) not in known)
    examples = (
        read_dataset(folder, [*flags, _NO_FLAG, *others], warn, has_tags=True) if flags else []
    )
    examples = [each for each in examples if each.path in raised]
    if not any(index <= len(flags) for each in examples for index in each.classes):
        return {}
    if others:
        warn(f"These subfolders name no flag, so their images should raise none: {listed(others)}")
    scores = {}
    for index, flag in enumerate(flags):
        truths = [(index in each.classes, raised[each.path]) for each in examples]
        pairs = [(has, not has if given is None else flag in given) for has, given in truths]
        right = pairs.count((True, True))
        for metric, wrong in {"precision": (False, True), "recall": (True, False)}.items():
            if count := right + pairs.count(wrong):
                scores[f"{flag} {metric}"] = proportion(right, count)
            else:
                warn(f"{flag} has no {metric}: no image {'raised' if wrong[1] else 'has'} it.")
    return scores


def cascade_table(
    model: LoadedArchive, paths: list[Path], progress: Progress
) -> list[tuple[str, ...]]:
    """For each step that runs when another is unsure: what each threshold would give and cost."""
    rows = []
    for name, step in model.record.steps.items():
        test = step.when
        if not (test and test.step and test.max_score is not None and paths):
            continue
        if test.label or step.crops or model.record.steps[test.step].crops:
            continue
        runs = [[_run(model, each, path) for each in (test.step, name)] for path in progress(paths)]
        if any(best is None for pair in runs for best, _ in pair):
            continue
        for threshold in sorted({*_THRESHOLDS, test.max_score}):
            passed, agreeing, costs = 0, 0, []
            for (small, small_ms), (large, large_ms) in runs:
                assert small and large
                is_passed = small.score <= threshold
                passed += is_passed
                agreeing += is_passed or small.label == large.label
                costs.append(small_ms + is_passed * large_ms)
            alone = mean(large_ms for _, (_, large_ms) in runs)
            rows.append(
                (
                    f"{test.step}, then {name}",
                    f"{threshold:g}{' (now)' * (threshold == test.max_score)}",
                    f"{passed / len(runs):.0%}",
                    proportion(agreeing, len(runs)).describe(".1%"),
                    f"{mean(costs):.1f}",
                    f"{mean(costs) / alone:.2f}",
                )
            )
    header = ("cascade", "max_score", "passed on", "agreement with the second", "ms", "over its ms")
    return [header, *rows] if rows else []


def _run(model: LoadedArchive, step: str, path: Path) -> tuple[Finding | None, float]:
    """One step's best label whatever its condition, and its milliseconds after decoding."""
    handler = model.pipeline.handler
    assert isinstance(handler, PipelineHandler)
    own, whole = handler._usual[step]
    job, clock, began = Job(path.read_bytes(), whole or own, 0), Clock(), time.perf_counter()
    (result,) = handler._member(step)._answer([job], clock)
    seconds = time.perf_counter() - began - clock.seconds["decode"]
    found = [each for each in findings_in(result) or () if each.box is None]
    return max(found, key=lambda each: each.score, default=None), 1000 * seconds
