"""Finding, and if need be downloading, a network's weights. Nothing here imports torch."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from servekit.common.digests import digest, digest_path
from servekit.common.errors import UserError
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights import paddle

Kind = Literal[
    "random", "torchvision", "timm", "transformers", "state_dict", "script", "pt2", "onnx", "paddle"
]

_KIND_OF_SUFFIX: dict[str, Kind] = {
    # .tar is as in model_best.pth.tar, which is not a tar file.
    **dict.fromkeys((".bin", ".ckpt", ".pt", ".pth", ".safetensors", ".tar"), "state_dict"),
    **dict.fromkeys((".torchscript", ".ts", ".jit"), "script"),
    ".pt2": "pt2",
    ".onnx": "onnx",
}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_HUB_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class HubRefused(UserError):
    """The hub could not be reached, or would not give a file."""


@dataclass(frozen=True)
class Source:
    kind: Kind
    path: Path = Path()  # the weights file, for the kinds that have one
    companions: tuple[Path, ...] = ()  # the other files that define the network
    revision: str | None = None
    sha256: str | None = None

    def fingerprint(self) -> str:
        return digest([self.kind, self.sha256, *map(digest_path, self.companions)])


def locate(entry: NetworkEntry) -> Source:
    source = _locate(entry)
    if entry.spec.sha256 not in (None, source.sha256):
        raise entry.error(
            "sha256",
            f"the weights' SHA-256 is {source.sha256 or 'not known, as they are not a file'}. If "
            "you changed the weights on purpose, correct or remove this key.",
        )
    return source


def _locate(entry: NetworkEntry) -> Source:
    scheme, _, rest = entry.spec.weights.partition(":")
    if entry.spec.weights.lower() == "random":
        return Source("random")
    if scheme.lower() == "torchvision" and rest:
        return Source("torchvision")
    if scheme.lower() == "hf":
        return _from_hub(entry, rest.strip())
    if rest and not entry.model.project.path(entry.spec.weights).exists():
        raise entry.error(
            "weights", f"unknown source {scheme!r}. Use hf:OWNER/REPO, torchvision:NAME or a path."
        )
    path = entry.existing_path("weights")
    return _from_folder(entry, path) if path.is_dir() else _from_file(entry, path)


def _from_file(entry: NetworkEntry, path: Path, revision: str | None = None) -> Source:
    kind = _KIND_OF_SUFFIX.get(path.suffix.lower())
    if kind is None:
        raise entry.error(
            "weights", f"can't tell what {path.name} holds. Use {', '.join(_KIND_OF_SUFFIX)}."
        )
    if kind in ("state_dict", "script"):
        kind = "script" if _is_script(path) else "state_dict"
    companions = _onnx_data_files(entry, path) if kind == "onnx" else ()
    return Source(kind, path, companions, revision, digest_path(path))


def _is_script(path: Path) -> bool:
    """Whether the file is TorchScript. torch.save also writes zip files, with the same suffixes."""
    try:
        with zipfile.ZipFile(path) as saved:
            return any(name.endswith("/constants.pkl") for name in saved.namelist())
    except zipfile.BadZipFile:
        return False


def _from_folder(entry: NetworkEntry, folder: Path, revision: str | None = None) -> Source:
    """Read a folder laid out as a hub repository of timm, of transformers or of PaddleOCR."""
    if (folder / paddle.SETTINGS_FILE).is_file():
        graph = folder / paddle.GRAPH_FILE
        if not graph.is_file():
            raise entry.error(
                "weights", f"{folder} has no {graph.name}. Take the model whose name ends in _onnx."
            )
        return Source(
            "paddle", graph, (folder / paddle.SETTINGS_FILE,), revision, digest_path(graph)
        )
    weights = next((folder / n for n in _HUB_WEIGHT_FILES if (folder / n).is_file()), None)
    config = folder / "config.json"
    if weights is None or not config.is_file():
        raise entry.error(
            "weights",
            f"{folder} needs config.json and model.safetensors, as a hub repository has. For "
            "other weights, name the file itself.",
        )
    if _is_timm(entry, config):
        return Source("timm", weights, (config,), revision, digest_path(weights))
    companions = (config, *(path for n in _PROCESSOR_FILES if (path := folder / n).is_file()))
    return Source("transformers", weights, companions, revision, digest_path(weights))


def _is_timm(entry: NetworkEntry, config: Path) -> bool:
    try:
        return "architecture" in json.loads(config.read_bytes())
    except ValueError as error:
        raise entry.error("weights", f"{config} is not valid JSON: {error}.") from None


def _from_hub(entry: NetworkEntry, address: str) -> Source:
    """`address` is OWNER/REPO[/FILE][@REVISION]."""
    address, _, revision = address.partition("@")
    owner, _, rest = address.partition("/")
    name, _, file = rest.partition("/")
    if not owner or not name:
        raise entry.error("weights", "write a hub model as hf:OWNER/REPO.")
    repository = f"{owner}/{name}"

    if file == paddle.SETTINGS_FILE or (not file and owner.lower() == "paddlepaddle"):
        folder = _download(entry, repository, paddle.SETTINGS_FILE, revision or None).parent
        _download(entry, repository, paddle.GRAPH_FILE, folder.name)
        return _from_folder(entry, folder, folder.name)
    if file:
        path = _download(entry, repository, file, revision or None)
        return _from_file(entry, path, path.parents[file.count("/")].name)
    config = _download(entry, repository, "config.json", revision or None)
    commit = config.parent.name  # the other files come from the same commit
    if not _is_timm(entry, config):
        _download_processor(entry, repository, commit)
    _download(entry, repository, _HUB_WEIGHT_FILES[0], commit, otherwise=_HUB_WEIGHT_FILES[1])
    return _from_folder(entry, config.parent, commit)


def _download_processor(entry: NetworkEntry, repository: str, commit: str) -> None:
    """A repository has either file or both, and transformers reads both."""
    refusals = []
    for file in _PROCESSOR_FILES:
        try:
            _download(entry, repository, file, commit)
        except HubRefused as error:
            refusals.append(error)
    if len(refusals) == len(_PROCESSOR_FILES):
        raise refusals[0]


def _download(
    entry: NetworkEntry, repository: str, file: str, revision: str | None, otherwise: str = ""
) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the hub client raises its own, its HTTP library's and the OS's
        if otherwise:
            return _download(entry, repository, otherwise, revision)
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        reason = reason.rstrip(".").removesuffix(": None")
        problem = (
            f"the Hugging Face hub did not give {repository}/{file} ({reason}). Check the name, "
            "the network and HF_TOKEN, or name a local copy."
        )
        if file not in (paddle.SETTINGS_FILE, paddle.GRAPH_FILE):
            problem += " To time an architecture without its weights, use `weights: random`."
        raise entry.error("weights", problem, HubRefused) from None


def _onnx_data_files(entry: NetworkEntry, path: Path) -> tuple[Path, ...]:
    """The files beside an ONNX graph that hold its weights, as torch's exporter writes them."""
    import onnx

    try:
        graph = onnx.load(path, load_external_data=False).graph
    except Exception as error:  # protobuf's own
        raise entry.error("weights", f"{path} is not an ONNX model ({error}).") from None
    files = {
        path.parent / item.value
        for tensor in graph.initializer
        for item in tensor.external_data
        if item.key == "location"
    }
    for file in files:
        if not file.is_file():
            raise entry.error("weights", f"{path} keeps its weights in {file}. Copy that too.")
    return tuple(sorted(files))
