"""Writing an imported model's YAML, weights and labels into the project."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.importing.old_archive import OldArchive
from servekit.runtime.types import Json

# The stock handlers' own settings.
_PREPROCESS = {
    "size": 224,
    "resize": 256,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
_OPTIONS: dict[str, Json] = {
    "classifier": {"top_k": 5, "reply_format": "stock"},
    "detector": {"min_score": 0.5, "max_detections": 300, "reply_format": "stock"},
}


def stock_model(old: OldArchive, project: Project, folder: Path) -> Json:
    """Write the weights and labels in `folder`, and return the YAML's keys."""
    assert old.handler
    weights, count = _convert(old, folder / "model")
    if not (count or old.labels()):
        raise UserError(
            "The archive has no index_to_name.json, and its network gives no class count."
        )
    network: Json = {"weights": str(weights.resolve().relative_to(project.root.resolve()))}
    network["labels"] = _write_labels(old, count, project, folder)
    if old.handler == "classifier":
        network["preprocess"] = _PREPROCESS
    keys = {"handler": old.handler, "networks": {"model": network}}
    return keys | {"options": _OPTIONS[old.handler]} | old.serving_keys()


def draft_model(old: OldArchive, name: str, project: Project, folder: Path) -> Json:
    """Copy all of a custom handler's files to `folder`, and return the keys that are known."""
    shutil.copytree(old.folder, folder, dirs_exist_ok=True)
    network: Json = {}
    if weights := old.file("serializedFile"):
        network["weights"] = str((folder / weights.name).relative_to(project.root))
    if old.labels():
        network["labels"] = _write_labels(old, 0, project, folder)
    networks = {"networks": {"model": network}} if network else {}
    return {"handler": name} | networks | old.serving_keys()


def write_yaml(path: Path, keys: Json) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        yaml.dump(keys, file, _Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Writes a list on one line."""


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def _convert(old: OldArchive, stem: Path) -> tuple[Path, int]:
    if not (weights := old.file("serializedFile")):
        raise UserError("The archive has no serialized file, so there are no weights to import.")
    arguments = [old.handler or "", old.folder, weights, stem, old.file("modelFile") or ""]
    command = [sys.executable, "-P", "-B", "-m", "servekit.importing.convert", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = "\n".join(done.stderr.strip().splitlines()[-6:])
        raise UserError(
            f"The archive's network can't be loaded here. Install what it needs:\n{cause}"
        )
    saved = json.loads(done.stdout.splitlines()[-1])
    return Path(saved["file"]), saved["classes"]


def _write_labels(old: OldArchive, count: int, project: Project, folder: Path) -> str:
    """A class with no name is called by its index, as TorchServe calls it."""
    names = old.labels()
    lines = [f"{names.get(index) or index}\n" for index in range(count or max(names) + 1)]
    path = next(p for n in ("labels.txt", "imported-labels.txt") if not (p := folder / n).exists())
    path.write_text("".join(lines), "utf-8")
    return str(path.relative_to(project.root))
