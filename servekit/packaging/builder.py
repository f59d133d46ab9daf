"""Building one archive. It replaces the previous archive only after it has passed a trial run."""

import traceback
from contextlib import suppress
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.digests import digest
from servekit.common.errors import UserError
from servekit.common.files import DiskFull, put_in_place
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.scratch import remove_abandoned, scratch
from servekit.packaging.export.scoring.handler_scores import check_handler_scores
from servekit.packaging.inputs import Inputs, gather, tool_versions
from servekit.packaging.packing import pack, stage_code_and_files
from servekit.packaging.spec.model_file import ModelFile, Say
from servekit.runtime.errors import BadRequest, RequestError
from servekit.runtime.handlers.base import Handler
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.handlers.tensor import TensorHandler
from servekit.runtime.loader import import_handler, oldest_format
from servekit.runtime.messages import suggest
from servekit.runtime.record import EXAMPLE_FILE, HANDLER_DIR, NETWORKS_DIR, Record
from servekit.tasks.registry import task_named, tasks

_WORK_PREFIX = ".build-"


def build_archive(model: ModelFile, say: Say, force: bool = False) -> Record:
    inputs = gather(model, say)
    target = model.project.store / f"{model.name}.mar"
    remove_abandoned(target.parent, _WORK_PREFIX)
    old = None if force else _usable_archive(target)
    if old and old.record and old.record.fingerprint == inputs.fingerprint:
        say("up to date")
        return old.record

    target.parent.mkdir(exist_ok=True)
    # Beside the target, so that the last step is an atomic rename. TorchServe skips hidden names.
    with scratch(target.parent, _WORK_PREFIX) as (work, _):
        stage = work / "stage"
        try:
            record = _stage(inputs, stage, old, say)
            new = _pack_and_try(stage, record, say)
        except RequestError as error:
            raise model.error(("example",), f"the handler refused it: {error}") from None
        except (UserError, DiskFull):
            raise
        except (Exception, SystemExit) as error:
            raise UserError(_explain_failure(error, inputs)) from None
        put_in_place(new, target)
    return record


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


def _stage(inputs: Inputs, stage: Path, old: Archive | None, say: Say) -> Record:
    """Fill the folder `stage` with the archive's files. Reuses `old`'s networks if they match."""
    model, spec = inputs.model, inputs.model.spec
    stage_code_and_files(inputs, stage)
    handler = import_handler(stage)
    try:
        parse_options(handler.Options, spec.options)
    except BadRequest as error:
        raise model.error(("options",), str(error)) from None

    record = Record(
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
    if old and old.record and old.record.networks_fingerprint == record.networks_fingerprint:
        say("the networks are unchanged, so reusing them")
        old.extract(stage, prefix=f"{NETWORKS_DIR}/")
        if takes_tensors:
            old.extract(stage, prefix=EXAMPLE_FILE)  # the old build may have generated it
        record.networks = old.record.networks
        for entry, _ in inputs.networks:
            check_handler_scores(entry, stage, record, opened={})  # the handler may have changed
    elif inputs.networks:
        from servekit.packaging.export.networks import build_networks  # imports torch

        build_networks(inputs, stage, record, takes_tensors)
    record.format = oldest_format(handler, record)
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
