"""Everything that goes into one archive, found, checked and fingerprinted before any slow work."""

import ast
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import get_args

import servekit
from servekit.common import samples
from servekit.common.digests import digest, digest_path, visible_files
from servekit.common.errors import UserError
from servekit.common.loaded_archive import own_record
from servekit.common.project import built_in_handlers, handlers_in
from servekit.packaging.pipelines.staging import Member
from servekit.packaging.spec.model_file import ModelFile, NetworkEntry, Say
from servekit.packaging.weights import paddle
from servekit.packaging.weights.sources import Source, locate
from servekit.runtime.messages import suggest

PACKAGE = Path(servekit.__file__).parent
_CODE_THAT_BUILDS = ("__init__.py", "common", "packaging", "runtime", "tasks")
_TOOLS = ("torch", "torchvision", "timm", "openvino", "nncf", "torch-model-archiver")

# These weights keep their accuracy when calibrated on the sample photos (docs/performance.md).
_VALIDATED_FOR_INT8 = ("hf:timm/resnet18.a1_in1k", "hf:timm/resnet50.a1_in1k")


@dataclass(frozen=True)
class Inputs:
    model: ModelFile
    handler: Path
    files: list[Path]
    example: bytes
    networks: list[tuple[NetworkEntry, Source]]
    networks_fingerprint: str
    fingerprint: str
    members: Mapping[str, Member] = field(default_factory=dict)  # a pipeline's

    def with_members(self, members: Mapping[str, Member]) -> "Inputs":
        records = {name: own_record(each.archive) for name, each in members.items()}
        # A gate on the shared layers goes through a member's handler.
        versions = {name: each.version for name, each in records.items()}
        return replace(
            self,
            members=members,
            networks_fingerprint=digest([self.networks_fingerprint, versions]),
            fingerprint=digest([self.fingerprint, versions]),
        )

    @property
    def has_built_in_handler(self) -> bool:
        return _is_built_in(self.handler)


def gather(model: ModelFile, say: Say) -> Inputs:
    spec = model.spec
    handler = _find_handler(model, say)
    files = [model.existing_path(("files",), written) for written in spec.files]
    if len({file.name for file in files}) < len(files):
        raise model.error(("files",), "two of them have the same name. Rename one.")
    example = _example(model)
    entries = [NetworkEntry(model, name, say) for name in spec.networks]
    for entry in entries:  # before any download; Paddle's networks are named for their roles
        _check_precision(entry, is_paddle=entry.name in get_args(paddle.Role))
    networks = [(entry, locate(entry)) for entry in entries]
    for entry, source in networks:
        _check_precision(entry, is_paddle=source.kind == "paddle")

    handler_side = [
        digest_path(handler),
        {file.name: digest_path(file) for file in files},
        hashlib.sha256(example).hexdigest(),
    ]
    # A lower precision is judged through the handler; an fp32 graph doesn't depend on it.
    calibrated = any(entry.spec.precision != "fp32" for entry in entries)
    networks_fingerprint = digest(
        [
            {entry.name: _network_inputs(entry, source) for entry, source in networks},
            handler_side if calibrated else None,
            [digest_path(PACKAGE / part) for part in _CODE_THAT_BUILDS],
            tool_versions(),
        ]
    )
    fingerprint = digest([model.name, spec.model_dump(), handler_side, networks_fingerprint])
    return Inputs(model, handler, files, example, networks, networks_fingerprint, fingerprint)


@cache
def tool_versions() -> dict[str, str]:
    return {"servekit": servekit.__version__} | {tool: metadata.version(tool) for tool in _TOOLS}


def _example(model: ModelFile) -> bytes:
    if model.spec.example is None:
        return samples.sample("cat.jpg")
    folder, _, name = model.spec.example.partition("/")
    is_sample = folder == "samples" and name in samples.SAMPLE_FILES
    if is_sample and not model.project.path(model.spec.example).exists():
        return samples.sample(name)  # git ignores samples/, so a clone has none
    path = model.existing_path(("example",), model.spec.example)
    if not path.is_file():
        raise model.error(("example",), f"{path} is a folder. Name one file.")
    return path.read_bytes()


def _network_inputs(entry: NetworkEntry, source: Source) -> list[object]:
    inputs: list[object] = [entry.spec.model_dump(), source.fingerprint()]
    if entry.spec.labels and entry.spec.labels.lower() != "imagenet":
        inputs.append(digest_path(entry.existing_path("labels")))
    if entry.spec.calibration:
        inputs.append(digest_path(entry.existing_path("calibration")))
    return inputs


def _check_precision(entry: NetworkEntry, is_paddle: bool) -> None:
    spec = entry.spec
    if spec.precision == "fp32":
        if spec.calibration:
            raise entry.error("calibration", "fp32 does not use it. Add `precision: int8`.")
        return
    if spec.engine == "torch":
        raise entry.error(
            "engine", f"{spec.precision} runs on OpenVINO. Remove this key, or use fp32."
        )
    if spec.precision == "bf16" or is_paddle:  # the build has images to check these
        return
    if spec.precision == "auto":
        raise entry.error("precision", "auto is for OCR's networks. Use fp32, bf16 or int8.")
    validated = spec.weights.partition("@")[0] in _VALIDATED_FOR_INT8 and not spec.preprocess
    if not (spec.calibration or validated or spec.weights.lower() == "random"):
        raise entry.error(
            "precision",
            "int8 can cost accuracy, so it has to be checked on images like yours. Add "
            "`calibration: FOLDER` beside it, or use fp32.",
        )


def _is_built_in(handler: Path) -> bool:
    """Whether this is a built-in handler, or a copy of one that is the same in every byte."""
    built_in = built_in_handlers().get(handler.stem)
    return built_in is not None and digest_path(built_in) == digest_path(handler)


def _find_handler(model: ModelFile, say: Say) -> Path:
    """The project's own handler of the YAML's name, or else the built-in one."""
    folder, built_in = model.project.handlers, built_in_handlers()
    handlers = built_in | handlers_in(folder)
    name = model.spec.handler.removeprefix("handlers/").removesuffix(".py")
    if name not in handlers:
        problem = f"{name!r} is neither built in nor in {folder}/."
        raise model.error(("handler",), f"{problem} {suggest(name, sorted(handlers))}")
    if name in built_in and handlers[name].resolve() != built_in[name].resolve():
        say(
            f"{handlers[name]} hides the built-in handler {name!r}, so servekit's fixes don't "
            "reach this model. Delete that copy, unless you have changed it."
        )
    for file in visible_files(handlers[name]):
        if file.suffix == ".py":
            _check_imports(file, model.project.root)
    return handlers[name]


def _check_imports(file: Path, root: Path) -> None:
    """Refuse imports of the project's own code, which work here and fail on a server."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            top = name.partition(".")[0]
            local = top in ("servekit", "handlers") or (root / f"{top}.py").exists()
            if local and not f"{name}.".startswith("servekit.runtime."):
                raise UserError(
                    f"{file}, line {node.lineno}: {name} would not be in the archive. Import "
                    "servekit.runtime and installed libraries; for code of your own, make the "
                    "handler a package and use relative imports."
                )
