"""Refusing a pipeline's YAML with the line at fault: first by itself, then beside its members."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError
from typing import NamedTuple

import regex

from servekit.common.archive import Archive
from servekit.common.loaded_archive import LoadedArchive, own_record
from servekit.packaging.spec.model_file import Key, ModelFile
from servekit.runtime.errors import BadRequest
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.messages import suggest
from servekit.runtime.steps.conditions import findings_in, text_in
from servekit.runtime.steps.spec import Condition, in_order


class _Reply(NamedTuple):
    """What a member's results hold."""

    has_scores: bool = False
    has_boxes: bool = False
    has_text: bool = False


_BY_TASK = {
    "classifier": _Reply(has_scores=True),
    "detector": _Reply(has_scores=True, has_boxes=True),
    "embedder": _Reply(),
    "ocr": _Reply(has_text=True),
}


def check_structure(model: ModelFile) -> None:
    steps = model.spec.steps
    if not steps:
        raise model.error(("steps",), "a pipeline needs them. Add one: `NAME: {model: MODEL}`.")
    if model.spec.networks:
        raise model.error(("networks",), "a pipeline's networks are its steps'. Remove this key.")
    names = model.project.model_names()
    for name, step in steps.items():
        if name in ("flags", "result"):
            raise model.error(("steps", name), "an output has this name. Rename the step.")
        if step.model not in names:
            hint = suggest(step.model, names)
            raise model.error(
                ("steps", name, "model"), f"there is no models/{step.model}.yaml. {hint}"
            )
        if step.crops:
            _check_step(model, ("steps", name, "crops"), step.crops)
    for key, condition in _conditions(model):
        _check_condition(model, key, condition)
    try:
        in_order(steps)
    except CycleError as error:
        cycle = error.args[1][::-1]
        problem = f"these steps wait for each other: {' needs '.join(cycle)}. Break the cycle."
        raise model.error(("steps", cycle[0]), problem) from None


def check_members(model: ModelFile, members: Mapping[str, Archive]) -> None:
    steps = model.spec.steps
    replies = {name: _reply_of(archive) for name, archive in members.items()}
    for name, step in steps.items():
        if any(each.signature for each in own_record(members[step.model]).networks.values()):
            problem = f"{step.model} takes tensors, and a step gets an image."
            raise model.error(("steps", name, "model"), problem)
        if step.crops and not replies[steps[step.crops].model].has_boxes:
            problem = f"step {step.crops!r} gives no boxes. Name a detector's step."
            raise model.error(("steps", name, "crops"), problem)
    for key, test in _conditions(model):
        if test.step is None:
            continue
        reply, labels = replies[steps[test.step].model], members[steps[test.step].model].labels()
        tests_scores = (test.label, test.min_score, test.max_score) != (None, None, None)
        if reply.has_text and not reply.has_scores and (test.matches is None or tests_scores):
            raise model.error(key, f"step {test.step!r} gives text. Test it with `matches` alone.")
        if not (reply.has_scores or reply.has_text):
            problem = (
                f"step {test.step!r} gives no scores or text. Test it in a `verdict` in Python."
            )
            raise model.error(key, problem)
        if test.label is not None and labels and test.label not in labels:
            problem = f"{steps[test.step].model} has no label {test.label!r}."
            raise model.error((*key, "label"), f"{problem} {suggest(test.label, labels)}")
        returned = steps[test.step].options.get("labels")
        if test.label and isinstance(returned, list) and test.label not in returned:
            problem = (
                f"the option `labels` of step {test.step!r} leaves {test.label!r} out. Add it."
            )
            raise model.error((*key, "label"), problem)


def check_options(model: ModelFile, name: str, schema: type, usual: Mapping[str, object]) -> None:
    try:
        parse_options(schema, {**usual, **model.spec.steps[name].options})
    except BadRequest as error:
        raise model.error(("steps", name, "options"), str(error)) from None


def _reply_of(archive: Archive) -> _Reply:
    """A user's handler may declare no task, so its reply to its example is looked at."""
    record = own_record(archive)
    if record.task in _BY_TASK or any(each.signature for each in record.networks.values()):
        return _BY_TASK.get(record.task or "", _Reply())
    with LoadedArchive(archive.path, on_cpu=True) as loaded:
        (result,) = loaded.answer([archive.example() or b""])
    found = findings_in(result)
    has_boxes = isinstance(result, dict) and "detections" in result and found is not None
    return _Reply(found is not None, has_boxes, text_in(result) is not None)


def _conditions(model: ModelFile) -> Iterator[tuple[Key, Condition]]:
    def with_parts(key: Key, condition: Condition) -> Iterator[tuple[Key, Condition]]:
        yield key, condition
        for word in ("any", "all"):
            for index, part in enumerate(getattr(condition, word) or ()):
                yield from with_parts((*key, word, str(index)), part)

    for name, step in model.spec.steps.items():
        yield from with_parts(("steps", name, "when"), step.when) if step.when else ()
    for name, flag in model.spec.flags.items():
        yield from with_parts(("flags", name), flag)


def _check_condition(model: ModelFile, key: Key, condition: Condition) -> None:
    given = condition.model_dump(exclude_none=True).keys()
    if len(given & {"any", "all"}) and len(given) > 1:
        raise model.error(key, "`any` or `all` stands alone. Move the other keys into its list.")
    if not given & {"step", "any", "all"}:
        raise model.error(key, "a condition needs `step`, `any` or `all`. Add one.")
    if condition.step is not None:
        _check_step(model, (*key, "step"), condition.step)
    low, high = condition.min_score, condition.max_score
    if low is not None and high is not None and low > high:
        raise model.error((*key, "min_score"), "it is above max_score, so nothing can meet both.")
    try:
        regex.compile(condition.matches or "")
    except regex.error as error:
        raise model.error((*key, "matches"), f"not a valid pattern: {error}.") from None


def _check_step(model: ModelFile, key: Key, name: str) -> None:
    if name not in model.spec.steps:
        raise model.error(key, f"there is no step {name!r}. {suggest(name, model.spec.steps)}")
