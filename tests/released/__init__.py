"""Each release keeps working: its public surface, and the files that it stored.

A folder here is named for a released commit, whose code wrote everything in it. Never edit those
files to make a test pass: later releases may add to the surface, and never remove from it.
"""

import base64
import json
import re
import zipfile
from pathlib import Path

from tests.support import COLOURS, colour_network, plain, save_pt2

SAVED = Path(__file__).parent
RELEASES = ("a6172f1", "d47c48c")


def saved_json(name):
    return json.loads((SAVED / name).read_text())


def read_bundle(name):
    """The files in a bundle, by path. Each follows a line `==> PATH <==`, as text or as base64."""
    _, *parts = re.split(r"\n==> (\S+) <==\n", (SAVED / name).read_text(encoding="utf-8"))
    return {
        path.removesuffix(".base64"): base64.b64decode(text) if path.endswith(".base64") else text
        for path, text in zip(parts[::2], parts[1::2], strict=True)
    }


def unpack(name, folder):
    for path, content in read_bundle(name).items():
        folder.write(path, content)


def write_archive(path, *bundles):
    """Zip bundles, each laid over the one before. The colours' network is made anew."""
    files = {"example": plain("red")}
    for bundle in bundles:
        files |= read_bundle(bundle)
    path.parent.mkdir(parents=True, exist_ok=True)
    network = path.with_suffix(".pt2")
    save_pt2(colour_network(), network)
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(network, "networks/model/fp32.pt2")
        for name, content in files.items():
            archive.writestr(name, content)
    network.unlink()
    return path


def write_photos(folder):
    """One photo of each colour, in a subfolder of that name, and a file that is no image."""
    for colour in COLOURS:
        folder.write(f"photos/{colour}/1.png", plain(colour))
    folder.write("broken.png", "not an image")


def key_paths(value, prefix=""):
    """Every key in a JSON value, written as `predictions[].label`."""
    if isinstance(value, list):
        return {path for each in value for path in key_paths(each, f"{prefix}[]")}
    paths = set()
    for key, each in value.items() if isinstance(value, dict) else ():
        path = f"{prefix}.{key}" if prefix else key
        paths |= {path, *key_paths(each, path)}
    return paths


def missing_keys(name, value):
    """The keys that a6172f1 had in this kind of JSON, and that `value` lacks."""
    return sorted(set(saved_json("a6172f1/json-keys.json")[name]) - key_paths(value))
