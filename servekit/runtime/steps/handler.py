"""The base class for a pipeline's handler, which runs its steps and raises its flags."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from servekit.runtime import memory
from servekit.runtime.clock import Clock
from servekit.runtime.engines.network import Network
from servekit.runtime.engines.shared_layers import remembering_layers
from servekit.runtime.errors import BadRequest, RequestError, TooLarge, attempt
from servekit.runtime.frames.merging import Frame
from servekit.runtime.handlers.base import Handler, Job
from servekit.runtime.handlers.options import BaseOptions, from_json, parse_options
from servekit.runtime.media import images
from servekit.runtime.media.footprint import footprint_of
from servekit.runtime.media.pictures import Picture, Upload
from servekit.runtime.messages import quote, suggest
from servekit.runtime.protocols.replies import to_json
from servekit.runtime.record import EXAMPLE_FILE, Record, TensorSpec
from servekit.runtime.steps.conditions import Seen, findings_in, holds
from servekit.runtime.steps.members import load_members, whole_options
from servekit.runtime.steps.spec import in_order, with_needs
from servekit.runtime.torchserve.metrics import Counter
from servekit.runtime.types import Json

_GROUP_BYTES = 256 * memory.MIB  # of the decoded images that go through the steps together
_RUNS = Counter("servekit_step_runs_total", ["step"])
_SECONDS = Counter("servekit_step_seconds_total", ["step"])


def _as_names(value: object) -> object:
    texts = value if isinstance(value, list) else [value]
    if len(texts) != 1 or not isinstance(texts[0], str):
        return value
    listed = from_json(texts[0])
    return listed if isinstance(listed, list) else texts[0].replace(",", " ").split()


class PipelineOptions(BaseOptions):
    """Subclass this as a PipelineHandler's `Options`."""

    steps: Annotated[
        Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(_as_names)
    ] = Field(default=None, description="Run only these steps, and those that they need.")
    step_options: dict[str, dict[str, Any]] = Field(
        default={}, description='Options for the steps, such as {"kind": {"top_k": 1}}.'
    )


class _StepOptions(NamedTuple):
    own: BaseOptions
    whole: BaseOptions | None


@dataclass
class _Passage:
    """One image's way through the steps."""

    job: Job
    picture: Picture
    size: float  # the most bytes that decoding the image takes
    wanted: Mapping[str, _StepOptions]
    pictures: dict[str, list[Picture]] = field(default_factory=dict)  # that each step looked at
    seen: dict[str, list[Seen]] = field(default_factory=dict)
    error: RequestError | None = None


class PipelineHandler(Handler):
    """Subclass this, and write `verdict`. docs/pipelines.md shows how."""

    task = "pipeline"
    if not TYPE_CHECKING:
        Options = PipelineOptions

    def __init__(self, folder: Path, record: Record, networks: Mapping[str, Network]) -> None:
        super().__init__(folder, record, networks)
        self._members, self._order = load_members(folder, record, networks), in_order(record.steps)
        conditions = [*record.flags.values(), *(e.when for e in record.steps.values() if e.when)]
        self._tests = [test for each in conditions for test in each.tests()]
        self._usual = {name: self._step_options(name, {}) for name in record.steps}

    def verdict(self, reply: Json, options: Any) -> Any:
        """Return the reply, given one with the YAML's `flags` and each step's result in `steps`."""
        return reply

    def merge_frames(self, frames: Sequence[Frame], options: Any) -> Any:
        """A flag is raised if any frame raises it, and each step is merged as its model's is."""
        merged = super().merge_frames(frames, options)
        if not all(isinstance(each.result, dict) for each in frames):
            return merged
        if all(isinstance(each.result.get("flags"), list) for each in frames):
            raised = [flag for each in frames for flag in each.result["flags"]]
            order = [*(flag for flag in self._record.flags if flag in raised), *raised]
            merged = merged | {"flags": [e for n, e in enumerate(order) if e not in order[:n]]}
        if all(list(each.result.get("steps") or ()) == list(self._record.steps) for each in frames):
            steps = {name: self._merge_step(name, frames, options) for name in self._record.steps}
            merged = merged | {"steps": steps}
        return merged

    def _merge_step(self, name: str, frames: Sequence[Frame], options: Any) -> Any:
        own = [replace(each, result=each.result["steps"][name]) for each in frames]
        if not (ran := [each for each in own if each.result is not None]):
            return None
        if (source := self._record.steps[name].crops) is None:
            changes = getattr(options, "step_options", {}).get(name, {})
            return self._member(name).merge_frames(ran, self._step_options(name, changes).own)
        # The list stays in the order of the merged boxes, with None where the step did not run.
        crops: list[Any] = []
        for frame, each in zip(frames, own, strict=True):
            found = frame.result["steps"][source] or []
            results = found if self._record.steps[source].crops else [found]
            crops += each.result or [None] * sum(len(findings_in(e) or ()) for e in results)
        return crops

    def _answer(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        with clock.stage("decode"):
            outcomes: dict[int, Any] = {n: attempt(self._open, job) for n, job in enumerate(jobs)}
        for group in self._groups(outcomes):
            self._run([outcomes[index] for index in group], clock)
            with clock.stage("postprocess"):
                outcomes |= {n: attempt(self._finish, outcomes[n]) for n in group}
        return list(outcomes.values())

    def _groups(self, outcomes: Mapping[int, Any]) -> list[list[int]]:
        """Small images go first, and together, in as much memory as the batch has."""
        sizes = {n: each.size for n, each in outcomes.items() if isinstance(each, _Passage)}
        groups: list[list[int]] = []
        room = 0.0
        for index in sorted(sizes, key=sizes.__getitem__):
            if not groups or sizes[index] > room:
                groups.append([])
                room = min(_GROUP_BYTES, memory.spare())
            groups[-1].append(index)
            room -= sizes[index]
        return groups

    def _open(self, job: Job) -> _Passage:
        steps, chosen = self._record.steps, getattr(job.options, "steps", None)
        changes = getattr(job.options, "step_options", {})
        for name in [each for each in (*(chosen or ()), *changes) if each not in steps]:
            raise BadRequest(f"The pipeline has no step {quote(name)}. {suggest(name, steps)}")
        wanted = {
            name: self._step_options(name, changes[name]) if name in changes else self._usual[name]
            for name in with_needs(chosen or steps, steps)
        }
        if job.picture:
            return _Passage(job, job.picture, 0, wanted)
        sides = {
            name: None if steps[name].crops else getattr(self._member(name), "min_side", None)
            for name in wanted
        }
        certain = [side for name, side in sides.items() if not steps[name].needs]
        header = images.open_image(job.data, megapixels := self._record.limits.megapixels)
        footprint = footprint_of(header, _largest(list(sides.values())))
        memory.require(size := footprint.with_work(4 * footprint.size[0] * footprint.size[1]))
        return _Passage(job, Upload(job.data, header, megapixels, _largest(certain)), size, wanted)

    def _step_options(self, name: str, changes: Json) -> _StepOptions:
        member, tests = self._member(name), [each for each in self._tests if each.step == name]
        given = member._record.options | self._record.steps[name].options | changes
        try:
            own = parse_options(member.Options, given)
        except BadRequest as error:
            raise _in_step(name, error) from None
        lowest = min((each.min_score for each in tests if each.min_score is not None), default=None)
        return _StepOptions(own, whole_options(member, given, lowest) if tests else None)

    def _run(self, passages: Sequence[_Passage], clock: Clock) -> None:
        with clock.stage("decode"):
            for each in passages:  # first, so that a bad file is no step's failure
                is_late, decoded = attempt(clock.check), attempt(each.picture.decoded, 1)
                each.error = decoded if isinstance(decoded, RequestError) else is_late
        with memory.holding(sum(each.size for each in passages)), remembering_layers():
            for name in self._order:
                self._run_step(
                    name, [e for e in passages if name in e.wanted and not e.error], clock
                )

    def _run_step(self, name: str, passages: Sequence[_Passage], clock: Clock) -> None:
        member, began = self._member(name), time.perf_counter()
        owners: list[_Passage] = []
        jobs: list[Job] = []
        for passage in passages:
            pictures = attempt(self._pictures_for, name, passage)
            if isinstance(pictures, RequestError):
                passage.error = _in_step(name, pictures)
            elif pictures is not None:
                passage.pictures[name], passage.seen[name] = pictures, []
                data = b"" if self._record.steps[name].crops else passage.job.data
                (own, whole), request = passage.wanted[name], passage.job.request
                jobs += [Job(data, own, request, each, whole) for each in pictures]
                owners += [passage] * len(pictures)
        has_tags = any(each.activation == "sigmoid" for each in member._record.networks.values())
        results = member._answer(jobs, clock) if jobs else []
        for passage, job, result in zip(owners, jobs, results, strict=True):
            if isinstance(result, RequestError):
                passage.error = passage.error or _in_step(name, result)
            else:
                whole = job.whole if job.whole_options else result
                passage.seen[name].append(Seen(result, whole, has_tags))
        _RUNS.add(len(jobs), step=name)
        _SECONDS.add(time.perf_counter() - began, step=name)

    def _pictures_for(self, name: str, passage: _Passage) -> list[Picture] | None:
        """What a step looks at in one image, or None if it does not run."""
        step = self._record.steps[name]
        if step.when and not holds(step.when, passage.seen):
            return None
        if step.crops is None:
            return [passage.picture]
        if step.crops not in passage.seen:
            return None
        boxes = list(_boxes(passage.pictures[step.crops], passage.seen[step.crops]))
        if len(boxes) > (limit := self._record.limits.crops):
            raise TooLarge(
                f"{step.crops!r} found {len(boxes)} boxes, and the limit is {limit} crops. Raise "
                "that step's min_score, or the pipeline's limits.crops."
            )
        return [picture.crop(box) for picture, box in boxes]

    def _finish(self, passage: _Passage) -> Any:
        if passage.error:
            return passage.error
        results: Json = dict.fromkeys(self._record.steps)
        for name, seen in passage.seen.items():
            own = [each.result for each in seen]
            results[name] = own if self._record.steps[name].crops else own[0]
        flags = [name for name, each in self._record.flags.items() if holds(each, passage.seen)]
        return self.verdict({"flags": flags, "steps": results}, passage.job.options)

    def _member(self, step: str) -> Handler:
        return self._members[self._record.steps[step].model]

    def _warm_up(self) -> None:
        """A step with a condition would otherwise first run for a client."""
        for name in (name for name, step in self._record.steps.items() if step.needs):
            example = ((member := self._member(name))._folder / EXAMPLE_FILE).read_bytes()
            member._answer([Job(example, self._usual[name].own, 0)], Clock())

    def _further_outputs(self) -> dict[str, tuple[TensorSpec, Callable[[Any], Any], object]]:
        def step_result(name: str, reply: Any) -> bytes:
            return to_json(reply["steps"][name])

        if self._record.task != PipelineHandler.task:  # the verdict has another shape
            return {}
        flags = TensorSpec(name="flags", datatype="BYTES", shape=[-1, -1])
        return {"flags": (flags, lambda reply: reply["flags"], "")} | {
            name: (
                TensorSpec(name=name, datatype="BYTES", shape=[-1]),
                partial(step_result, name),
                None,
            )
            for name in self._record.steps
        }

    def _options_for(self, outputs: Sequence[str]) -> dict[str, object]:
        record = self._record
        is_usual = (
            type(self).verdict is PipelineHandler.verdict and "steps" in self.Options.model_fields
        )
        if not (is_usual and set(outputs) <= {"flags", *record.steps}):
            return {}
        flagging = [s for each in record.flags.values() for s in each.steps if "flags" in outputs]
        return {"steps": [*flagging, *(each for each in outputs if each != "flags")] or None}


def _largest(sides: Sequence[int | None]) -> int | None:
    """None stands for the image's full size."""
    return None if None in sides else max(filter(None, sides), default=1)


def _boxes(pictures: Sequence[Picture], seen: Sequence[Seen]) -> Iterator[tuple[Picture, Any]]:
    for picture, each in zip(pictures, seen, strict=True):
        if (found := findings_in(each.result)) is None or any(f.box is None for f in found):
            raise ValueError("The step whose crops are wanted gave no boxes.")
        yield from ((picture, finding.box) for finding in found)


def _in_step(name: str, error: RequestError) -> RequestError:
    if isinstance(error, memory.NeedsMemory):
        return error
    named = type(error).__new__(type(error))  # a copy, since several images may share an error
    vars(named).update(vars(error))
    named.args, named.__cause__ = (f"Step {name!r} failed: {error}",), error.__cause__
    return named
