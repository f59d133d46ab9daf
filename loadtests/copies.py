"""Makes many models from one classifier. Each has its own files, and labels that name it."""

import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from loadtests.drills.client import Request
from servekit.common.archive import MANIFEST_FILE, Archive
from servekit.common.errors import UserError
from servekit.runtime.record import NETWORKS_DIR, RECORD_FILE

_NETWORK = f"{NETWORKS_DIR}/model"
_LABELS = f"{_NETWORK}/labels.txt"
_PAGE = 4096


def copy_as(
    archive: Archive,
    name: str,
    folder: Path,
    files: Callable[[], Mapping[str, bytes]] = dict,
    **record: object,
) -> Path:
    """Write FOLDER/NAME.mar, unless it is there. `files` gives new files, and `record` changes keys
    of its servekit.json."""
    if (path := folder / f"{name}.mar").exists():
        return path
    with zipfile.ZipFile(archive.path) as mar:
        if _LABELS not in mar.namelist():
            raise UserError(f"{archive.path} has no labels. Name a classifier that has.")
        manifest, labels = json.loads(mar.read(MANIFEST_FILE)), mar.read(_LABELS).decode()
        fields = json.loads(mar.read(RECORD_FILE)) | {"name": name} | record
    manifest["model"]["modelName"] = name
    changed: dict[str, str | bytes] = {
        **files(),
        MANIFEST_FILE: json.dumps(manifest),
        RECORD_FILE: json.dumps(fields),
        _LABELS: "".join(f"{name}/{label}\n" for label in labels.splitlines()),
    }
    folder.mkdir(parents=True, exist_ok=True)
    return archive.copy_with(changed, path.with_suffix(".part")).path.replace(path)


def own_weights(archive: Archive, seed: int, has_fallback: bool) -> dict[str, bytes]:
    """The network's files with the lowest bit of some weights changed, so that every page of them
    differs from another seed's and the answers hardly do. Without a fallback, its file is empty."""
    assert archive.record
    network, rng = archive.record.networks["model"], np.random.default_rng(seed)
    if network.tuned.engine != "openvino":
        raise UserError(f"{archive.path} does not run on OpenVINO. Name a classifier that does.")
    graph, values = (f"{_NETWORK}/{each}" for each in network.tuned.files)
    with zipfile.ZipFile(archive.path) as mar:
        weights = np.frombuffer(bytearray(mar.read(values)), np.uint8)
        constants = ElementTree.fromstring(mar.read(graph)).iterfind(".//data[@offset]")
    for start, size in {(int(e.attrib["offset"]), int(e.attrib["size"])) for e in constants}:
        pages = np.arange(start, start + size - _PAGE + 1, _PAGE)
        weights[pages + 4 * rng.integers(_PAGE // 4, size=len(pages))] ^= 1
    others = set() if has_fallback else set(network.reference.files) - set(network.tuned.files)
    return {values: weights.tobytes()} | {f"{_NETWORK}/{each}": b"" for each in others}


def requests_for(name: str, originals: Sequence[Request]) -> list[Request]:
    """Address requests to a copy, and expect its labels, so another model's reply is wrong."""

    def renamed(result: dict[str, list[dict[str, object]]]) -> dict[str, object]:
        ranking = result["predictions"]
        return {"predictions": [each | {"label": f"{name}/{each['label']}"} for each in ranking]}

    return [r._replace(model=name, results=tuple(map(renamed, r.results))) for r in originals]
