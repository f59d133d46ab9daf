"""Building one archive. It replaces the previous archive only after it has passed a trial run."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.digests import digest
from servekit.common.errors import UserError
from servekit.common.files import DiskFull, put_in_place
from servekit.common.loaded_archive import LoadedArchive, own_record
from servekit.common.scratch import remove_abandoned, scratch
from servekit.packaging.export.scoring.handler_scores import check_handler_scores
from servekit.packaging.inputs import Inputs, gather, tool_versions
from servekit.packaging.packing import pack, stage_code_and_files
from servekit.packaging.pipelines.checks import check_members, check_structure
from servekit.packaging.pipelines.staging import Member, stage_members, stage_networks
from servekit.packaging.spec.model_file import ModelFile, Say, read_model_file
from servekit.runtime.errors import BadRequest, RequestError
from servekit.runtime.handlers.base import Handler, MissingFile
from servekit.runtime.handlers.importing import import_handler
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.handlers.tensor import TensorHandler
from servekit.runtime.messages import suggest
from servekit.runtime.record import (
    EXAMPLE_FILE,
    FORMAT,
    HANDLER_DIR,
    LABELS_FILE,
    NETWORKS_DIR,
    Record,
)
from servekit.runtime.steps.handler import PipelineHandler
from servekit.tasks.registry import task_named, tasks

_WORK_PREFIX = ".build-"

Reader = Callable[[str], ModelFile]


def build_archive(
    model: ModelFile, say: Say, force: bool = False, read: Reader | None = None
) -> Record:
    """`read` gives the YAML of a pipeline's member, by its name."""
    inputs = gather(model, say)
    if model.spec.steps or model.spec.flags or model.spec.handler == PipelineHandler.task:
        inputs = inputs.with_members(_build_members(model, say, force, read))
    target = model.project.store / f"{model.name}.mar"
    return own_record(_build(inputs, target, say, force))


def _build_members(
    model: ModelFile, say: Say, force: bool, read: Reader | None
) -> dict[str, Member]:
    """A member is built apart from model_store/, so that it is neither served nor replaced."""
    check_structure(model)
    project, members = model.project, dict[str, Member]()
    for step, name in ((step, each.model) for step, each in model.spec.steps.items()):
        if name in members:
            continue
        file = read(name) if read else read_model_file(project, project.model_file(name))
        if file.spec.steps:
            problem = f"{name} is a pipeline itself. Copy its steps into this one."
            raise model.error(("steps", step, "model"), problem)
        say_for_member = partial(_say_for, name, say)
        inputs = gather(file, say_for_member)
        stored = None if force else _usable_archive(project.store / f"{name}.mar")
        if stored and stored.record and stored.record.fingerprint == inputs.fingerprint:
            say_for_member("up to date")
        else:
            stored = _build(inputs, project.members / f"{name}.mar", say_for_member, force)
        members[name] = Member(file, stored)
    check_members(model, {name: each.archive for name, each in members.items()})
    return members


def _say_for(member: str, say: Say, line: str) -> None:
    say(f"{member}: {line}")


def _build(inputs: Inputs, target: Path, say: Say, force: bool) -> Archive:
    model = inputs.model
    remove_abandoned(target.parent, _WORK_PREFIX)
    old = None if force else _usable_archive(target)
    if old and old.record and old.record.fingerprint == inputs.fingerprint:
        say("up to date")
        return old
    # A model that is also a pipeline's member may have its networks in either place.
    others = [folder / target.name for folder in (model.project.store, model.project.members)]
    earlier = [] if force else [old, *(_usable_archive(e) for e in others if e != target)]

    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so that the last step is an atomic rename. TorchServe skips hidden names.
    with scratch(target.parent, _WORK_PREFIX) as (work, _):
        stage = work / "stage"
        try:
            record = _stage(inputs, stage, list(filter(None, earlier)), say)
            new = _pack_and_try(stage, record, say)
        except RequestError as error:
            raise model.error(("example",), f"the handler refused it: {error}") from None
        except (UserError, DiskFull):
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, MissingFile) and error.name == LABELS_FILE and inputs.networks:
                problem = "these weights have no labels. Name a file with one a line."
                raise inputs.networks[0][0].error("labels", problem) from None
            raise UserError(_explain_failure(error, inputs)) from None
        return Archive.read(put_in_place(new, target))


def _pack_and_try(stage: Path, record: Record, say: Say) -> Path:
    """Write the archive and run its example. Drops `record.task` if the reply does not fit it."""
    path = pack(stage, record)
    # On the CPU, so that an archive meant for a GPU can be built without one.
    with LoadedArchive(path, on_cpu=True) as trial:
        trial.pipeline.handler.check()
        trial.warm_up()
        if record.task is None:
            return path
        (result,) = trial.answer([(stage / EXAMPLE_FILE).read_bytes()])
    if task_named(record.task).is_valid(result):
        return path
    say(
        f"warning: ignored the handler's task {record.task!r}, as the handler's reply has another "
        "shape. Remove `task` from the handler."
    )
    record.task = None
    return pack(stage, record)


def _declared_task(handler: type[Handler], say: Say) -> str | None:
    if handler.task is None or handler.task in list(tasks()):
        return handler.task
    hint = suggest(str(handler.task), tasks())
    say(f"warning: ignored the handler's task {handler.task!r}. {hint}")
    return None


def _usable_archive(path: Path) -> Archive | None:
    with suppress(UserError, FileNotFoundError):
        archive = Archive.read(path)
        if archive.is_intact():
            return archive
    return None


def _stage(inputs: Inputs, stage: Path, earlier: list[Archive], say: Say) -> Record:
    """Fill the folder `stage` with the archive's files. Reuses earlier networks if they match."""
    model, spec = inputs.model, inputs.model.spec
    stage_code_and_files(inputs, stage)
    handler = import_handler(stage)
    try:
        parse_options(handler.Options, spec.options)
    except BadRequest as error:
        raise model.error(("options",), str(error)) from None

    record = Record(
        format=FORMAT,
        name=model.name,
        version="",
        fingerprint=inputs.fingerprint,
        networks_fingerprint=inputs.networks_fingerprint,
        task=_declared_task(handler, say),
        networks={},
        built_with=tool_versions(),
        # The record has the YAML's settings under the same names.
        **spec.model_dump(include=Record.model_fields.keys() - {"networks"}),
    )
    record.networks_fingerprint = digest([record.networks_fingerprint, record.task])
    takes_tensors = issubclass(handler, TensorHandler)
    if takes_tensors:
        if "model" not in spec.networks:
            raise model.error(("networks",), "a tensor handler needs one named `model`. Add it.")
        # A tensor network's signature depends on the example.
        record.networks_fingerprint = digest([record.networks_fingerprint, inputs.example.hex()])
    if bool(inputs.members) != issubclass(handler, PipelineHandler):
        problem = "`steps` go with `handler: pipeline`, or with a subclass of PipelineHandler."
        raise model.error(("handler",), problem)
    stage_members(model, inputs.members, stage, record)
    wanted = record.networks_fingerprint
    old = next((e for e in earlier if e.record and e.record.networks_fingerprint == wanted), None)
    if old and old.record:
        say("the networks are unchanged, so reusing them")
        old.extract(stage, prefix=f"{NETWORKS_DIR}/")
        if takes_tensors:
            old.extract(stage, prefix=EXAMPLE_FILE)  # the old build may have generated it
        record.networks, record.shared_layers = old.record.networks, old.record.shared_layers
        for entry, _ in inputs.networks:
            check_handler_scores(entry, stage, record, opened={})  # the handler may have changed
    elif inputs.members:
        from servekit.packaging.pipelines.sharing import share_layers  # imports torch

        stage_networks(inputs.members, stage, record)
        share_layers(stage, record, inputs.members, say)
    elif inputs.networks:
        from servekit.packaging.export.networks import build_networks  # imports torch

        build_networks(inputs, stage, record, takes_tensors)
    engines = [str(network.tuned) for network in record.networks.values()]
    record.version = digest([inputs.fingerprint, engines])[:12]
    return record


def _explain_failure(error: BaseException, inputs: Inputs) -> str:
    """The traceback from the handler's code on, with its path as the user knows it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if f"/{HANDLER_DIR}/" in frame.filename]
    for frame in own:
        assert frame.line is not None  # read it while the staged file still has this name
        inside = frame.filename.rpartition(f"/{HANDLER_DIR}/")[2]
        frame.filename = str(inputs.handler / inside if inputs.handler.is_dir() else inputs.handler)
    shown = frames[frames.index(own[0]) :] if own else frames[-1:]
    lines = [*traceback.format_list(shown), *traceback.format_exception_only(error)]
    return f"{inputs.model.path}: the archive failed its trial run:\n{''.join(lines).rstrip()}"
