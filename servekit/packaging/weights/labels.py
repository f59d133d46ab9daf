"""Class labels, from the user's file or ImageNet's."""

import json
from pathlib import Path
from typing import Any

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.runtime.messages import quote


def read_labels(path: Path) -> list[str]:
    """Read a file with one label a line, or JSON that gives each label's index."""
    text = read_text(path)
    lines = _from_json(path, text) if path.suffix.lower() == ".json" else text.splitlines()
    return [" ".join(line.split()) for line in lines if line.strip()]


def _from_json(path: Path, text: str) -> list[str]:
    try:
        entries = json.loads(text)
        if isinstance(entries, list):
            pairs = [_index_and_name(place, each) for place, each in enumerate(entries)]
        elif not isinstance(entries, dict):
            raise ValueError("it is neither a list nor an object")
        elif all(key.isdecimal() for key in entries):
            # TorchServe's index_to_name.json has an ImageNet id before each name.
            pairs = [(int(k), v[-1] if _are_texts(v) else v) for k, v in entries.items()]
        else:
            pairs = [(index, name) for name, index in entries.items()]
        return _in_order(pairs)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f'{path}: {error}. Write a JSON list of labels, or {{"0": "cat", "1": "dog"}} with '
            "every index from 0."
        ) from None


def _are_texts(entry: object) -> bool:
    return isinstance(entry, list) and bool(entry) and all(isinstance(n, str) for n in entry)


def _index_and_name(place: int, entry: Any) -> tuple[object, object]:
    """Read a list's entry: a name, a name and its index in either order, or an object with both."""
    if isinstance(entry, dict):
        indexes = [entry[key] for key in ("index", "id") if key in entry]
        names = [entry[key] for key in ("name", "label") if key in entry]
        if len(names) != 1:
            raise ValueError(f"entry {place} needs one `name` or `label`")
        return next(iter(indexes), place), names[0]
    if not isinstance(entry, list):
        return place, entry
    indexes = [each for each in entry if type(each) is int or str(each).isdecimal()]
    if len(entry) == 2 and len(indexes) == 1:
        return int(indexes[0]), entry[1 - entry.index(indexes[0])]
    if _are_texts(entry) and not (indexes and len(entry) > 1):
        return place, entry[-1]
    raise ValueError(f"entry {place}, {quote(entry)}, is not one label and its index")


def _in_order(pairs: list[tuple[Any, Any]]) -> list[str]:
    names: dict[int, str] = {}
    for index, name in pairs:
        if not (type(index) is int or (isinstance(index, str) and index.isdecimal())):
            raise ValueError(f"the index of {quote(name)} is {quote(index)}, and no number")
        if type(name) not in (str, int, float) or not str(name).strip():
            raise ValueError(f"label {index} is {json.dumps(name)[:50]}, and no name")
        if int(index) in names:
            raise ValueError(f"two labels have the index {index}")
        names[int(index)] = str(name)
    if missing := set(range(len(names))) - names.keys():
        raise ValueError(f"no label has the index {min(missing)}")
    return [names[index] for index in range(len(names))]


def labels_fit(labels: int, outputs: int) -> bool:
    """Whether the counts fit. A binary classifier has one output, and may have two labels."""
    return labels == outputs or (labels, outputs) == (2, 1)


def imagenet_labels(subset: str = "imagenet-1k") -> list[str]:
    """Each class's first name, spelled as in TorchServe's own examples: tiger_cat."""
    from timm.data import ImageNetInfo

    descriptions = ImageNetInfo(subset).label_descriptions()
    return [text.split(",")[0].strip().replace(" ", "_") for text in descriptions]
