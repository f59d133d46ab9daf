"""A TorchServe workflow: one node decodes, a node runs each member, and one gathers the results."""

import json
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import yaml

from loadtests.pipelines.engine import Member, prepare, recipe_of
from servekit.runtime.types import Json

_member, _recipe = cache(Member), cache(recipe_of)


def decode(unpacked: str, batch: list[Json] | None, _: Any) -> list[bytes]:
    recipe = _recipe(Path(unpacked))
    return [prepare(bytes(each["body"]), recipe).tobytes() for each in batch or ()]


def classify(unpacked: str, batch: list[Json] | None, _: Any) -> list[Json]:
    member, recipe = _member(Path(unpacked)), _recipe(Path(unpacked))
    rows = [np.frombuffer(each["body"], np.uint8) for each in batch or ()]
    return member([row.reshape(recipe.height, recipe.width, 3) for row in rows]) if rows else []


def gather(batch: list[Json] | None, _: Any) -> list[Json]:
    return [{name: json.loads(result) for name, result in each.items()} for each in batch or ()]


def write_workflow(members: Sequence[Path], store: Path) -> None:
    """Write `all.war` and its models' archives, for the unpacked members."""
    imports = f"from functools import partial\nimport {__name__} as nodes\n"
    names = [f"member{number}" for number in range(len(members))]
    for name, unpacked in zip(names, members, strict=True):
        model = {"modelName": name, "modelVersion": "1", "handler": f"{name}.py"}
        with ZipFile(store / f"{name}.mar", "w") as archive:
            manifest = {"runtime": "python", "model": model, "archiverVersion": "0.12.0"}
            archive.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest))
            handle = f"handle = partial(nodes.classify, {str(unpacked)!r})\n"
            archive.writestr(f"{name}.py", imports + handle)
    serving = {"min-workers": 1, "max-workers": 1, "batch-size": 4, "max-batch-delay": 1}
    serving |= {"retry-attempts": 1, "timeout-ms": 60_000}
    spec = {
        "models": serving | {name: {"url": f"{name}.mar"} for name in names},
        "dag": {"decode": names} | {name: ["gather"] for name in names},
    }
    workflow = {"workflowName": "all", "specFile": "all.yaml", "handler": "ends.py"}
    with ZipFile(store / "all.war", "w") as archive:
        manifest = {"workflow": workflow, "archiverVersion": "0.2.15", "createdOn": time.ctime()}
        archive.writestr("WAR-INF/MANIFEST.json", json.dumps(manifest))
        archive.writestr("all.yaml", yaml.safe_dump(spec))
        ends = f"decode = partial(nodes.decode, {str(members[0])!r})\ngather = nodes.gather\n"
        archive.writestr("ends.py", imports + ends)
