"""Summarises what a reply says, for the front's metrics (front/metrics/AnswerMetrics.java)."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from servekit.runtime.steps.conditions import findings_in

_LONGEST_TEXT = 100


def summary_of(results: Sequence[Any], task: str | None) -> str | None:
    pairs = [pair for result in results for pair in _pairs(result, task)]
    return json.dumps(pairs, separators=(",", ":")) if pairs else None


def _pairs(result: Any, task: str | None) -> Iterator[tuple[str, str | float]]:
    fields = result if isinstance(result, dict) else {}
    # With no task, an object of numbers need not be a ranking.
    if task in ("classifier", "detector") or "predictions" in fields or "detections" in fields:
        best = max(findings_in(result) or (), key=lambda each: each.score, default=None)
        yield "label", best.label[:_LONGEST_TEXT] if best else "(none)"
        if best and math.isfinite(best.score):
            yield "score", float(best.score)
    if isinstance(flags := fields.get("flags"), list):
        yield from (("flag", each[:_LONGEST_TEXT]) for each in flags if isinstance(each, str))
    yield from (("warning", each[:_LONGEST_TEXT]) for each in set(_warnings(fields)))


def _warnings(part: Any) -> Iterator[str]:
    """The types of a result's warnings, with those of its pages and its steps."""
    if isinstance(part, list):
        yield from (kind for each in part for kind in _warnings(each))
    elif isinstance(part, dict):
        if isinstance(own := part.get("warnings"), list):
            yield from (
                str(each["type"]) for each in own if isinstance(each, dict) and "type" in each
            )
        steps = part.get("steps")
        yield from _warnings(
            [part.get("pages"), *(steps.values() if isinstance(steps, dict) else ())]
        )
