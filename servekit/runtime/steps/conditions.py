"""Testing steps' results, which are read by their shape."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from servekit.runtime.errors import OutOfTime
from servekit.runtime.steps.spec import Condition

_MATCH_SECONDS = 0.25


class Finding(NamedTuple):
    label: str
    score: float
    box: Sequence[float] | None = None


class Seen(NamedTuple):
    """What conditions may know of a step's result for one image or crop."""

    result: Any
    whole: Any  # the result with the scores that the step's options leave out
    has_tags: bool = False  # each label has a score of its own


def findings_in(result: Any) -> list[Finding] | None:
    """A classifier's or a detector's labels in either reply_format, or None for another reply."""
    if isinstance(result, dict):
        listed = result.get("predictions", result.get("detections"))
        if isinstance(listed, list) and all(isinstance(e, dict) and "score" in e for e in listed):
            return [Finding(str(e.get("label")), e["score"], e.get("box")) for e in listed]
        if all(isinstance(score, float) for score in result.values()):
            return [Finding(*pair) for pair in result.items()]
    elif isinstance(result, list) and all(isinstance(e, dict) and "score" in e for e in result):
        return [Finding(label := next(iter(e)), e["score"], e[label]) for e in result]
    return None


def text_in(result: Any) -> str | None:
    text = result.get("text") if isinstance(result, dict) else result
    return text if isinstance(text, str) else None


def holds(condition: Condition, seen: Mapping[str, Sequence[Seen]]) -> bool:
    """`seen` has the steps that ran."""
    if condition.any:
        return any(holds(part, seen) for part in condition.any)
    if condition.all:
        return all(holds(part, seen) for part in condition.all)
    return any(_is_met(condition, each) for each in seen.get(condition.step or "", ()))


def _is_met(test: Condition, seen: Seen) -> bool:
    if (text := text_in(seen.result)) is not None and test.matches is not None:
        return _matches(test.matches, text)
    is_bounded = test.min_score is not None or test.max_score is not None
    if (found := findings_in(seen.whole)) is None:
        raise ValueError(f"A condition tests step {test.step!r}, whose result has no scores.")
    if found and found[0].box is not None and test.min_score is None:
        found = findings_in(seen.result) or []  # a box below the step's own min_score is noise
    best = sorted(found, key=lambda each: -each.score)[:1]
    if test.label is None and test.matches is None:
        found = best
    elif not is_bounded and found and found[0].box is None:
        found = [each for each in found if each.score >= 0.5] if seen.has_tags else best
    return any(
        (test.min_score is None or each.score >= test.min_score)
        and (test.max_score is None or each.score <= test.max_score)
        and test.label in (None, each.label)
        and (test.matches is None or _matches(test.matches, each.label))
        for each in found
    )


def _matches(pattern: str, text: str) -> bool:
    import regex  # re has no time limit, and the text comes from the upload

    try:
        return regex.search(pattern, text, timeout=_MATCH_SECONDS) is not None
    except TimeoutError:
        raise OutOfTime(
            f"The pattern {pattern!r} took over {_MATCH_SECONDS} s on this image's text. Simplify "
            "it in the pipeline's YAML."
        ) from None
