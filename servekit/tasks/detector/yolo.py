"""A data set in YOLO's layout: a text file of boxes for each image, and often a data.yaml."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.input_files import image_files
from servekit.runtime.messages import listed, quote
from servekit.tasks.detector.true_boxes import TrueBox, Truth

_NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")
_EDGE = 1.05  # tools let a box stick out a little


class _Description(NamedTuple):
    path: Path
    names: list[str]
    keypoint_values: int = 0  # after each box
    val: Sequence[str] = ()  # folders, or lists of images
    root: str = ""


def read_yolo(
    folder: Path, labels: Sequence[str], warn: Callable[[str], None]
) -> dict[Path, Truth]:
    """Empty if no image has a label file."""
    files = {image: _label_file(image) for image in image_files(folder)}
    if not any(files.values()):
        return {}
    if (described := _description(folder)) is None:
        warn(f"{folder} has no data.yaml or classes.txt, so its class numbers are the model's own.")
        described = _Description(folder, list(labels))
    if val := _validation_images(described, folder):
        kept = {image: file for image, file in files.items() if _absolute(image) in val}
        if 0 < len(kept) < len(files):  # none if the folder is another split, named on purpose
            warn(f"Only the {len(kept):,} images of `val` in {described.path} are read.")
            files = kept
    if bare := [str(image) for image, file in files.items() if not file]:
        warn(f"Images with no label file count as having no objects: {listed(bare)}")
    return {
        image: Truth(list(_rows(file, described)) if file else []) for image, file in files.items()
    }


def _absolute(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)  # an image may be a link


def _validation_images(described: _Description, folder: Path) -> set[Path]:
    """`path` often names another machine's folder, and Roboflow starts each split with ../."""
    home, found = described.path.parent, set[Path]()
    for written in (each.replace("\\", "/") for each in described.val):
        parts = Path(written).parts
        ends = (home.joinpath(*parts[n:]) for n in range(len(parts)) if parts[n] not in ("..", "/"))
        places = [home / described.root / written, *ends, home / written]
        inside = sorted(places, key=lambda p: not p.resolve().is_relative_to(home.resolve()))
        if (split := next(filter(Path.exists, inside), None)) is None:
            if folder.resolve() != home.resolve():
                continue
            raise UserError(
                f"{described.path}: `val` is {written}, which is not in {home}. Correct it, or "
                "give the folder of the images to score."
            )
        if split.is_dir():
            found.update(map(_absolute, image_files(split)))
        else:
            lines = [line.strip() for line in read_text(split).splitlines() if line.strip()]
            found.update(_absolute(root / line) for line in lines for root in (split.parent, home))
    return found


def _label_file(image: Path) -> Path | None:
    """Beside the image, or at the same place with `labels` for the last `images`."""
    folders, parts = [image.parent], list(image.parent.absolute().parts)
    if places := [place for place, part in enumerate(parts) if part.lower() == "images"]:
        before, after = parts[: places[-1]], parts[places[-1] + 1 :]
        folders += [Path(*before, name, *after) for name in ("labels", "Labels")]
    folders.append(image.parent / "labels")
    files = (each / f"{image.stem}{suffix}" for each in folders for suffix in (".txt", ".TXT"))
    return next(filter(Path.is_file, files), None)


def _description(folder: Path) -> _Description | None:
    """A split, such as images/val, has its description further up."""
    places = [folder, folder / "labels", *folder.resolve().parents[:2]]
    path = next((p for each in places for n in _NAME_FILES if (p := each / n).is_file()), None)
    if path is None:
        return None
    if path.suffix not in (".yaml", ".yml"):
        return _Description(path, [n.strip() for n in read_text(path).splitlines() if n.strip()])
    try:
        fields = yaml.load(read_text(path), yaml.BaseLoader)  # `no` and `1` stay text
        names, val = fields["names"], fields.get("val") or []
        return _Description(
            path,
            names if isinstance(names, list) else [names[str(n)] for n in range(len(names))],
            math.prod(map(int, fields.get("kpt_shape") or [0])),
            [val] if isinstance(val, str) else list(map(str, val)),
            str(fields.get("path", "")),
        )
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        raise UserError(
            f"{path}: expected `names`, with each class's name in order, and any `kpt_shape` as "
            "two numbers."
        ) from None


def _rows(path: Path, described: _Description) -> Iterator[TrueBox]:
    """A row is a class, and then a box, a box with its keypoints, or an outline."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.split()):
            continue
        try:
            index, *values = map(float, cells)
        except ValueError:
            index, values = math.nan, []
        # With no kpt_shape, keypoints show by every third value: a visibility of 0, 1 or 2.
        has_visibility = len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
        if len(values) == 4 + described.keypoint_values or has_visibility:
            values = values[:4]
        is_outline = len(values) >= 6 and len(values) % 2 == 0 and not described.keypoint_values
        if not ((len(values) == 4 or is_outline) and all(abs(each) <= _EDGE for each in values)):
            raise UserError(
                f"{path}, line {number}: expected a class number, and the box's centre, width and "
                f"height as shares of the image, such as `0 0.5 0.5 0.2 0.1`, not {quote(line)}."
            )
        if index not in range(len(names := described.names)):
            raise UserError(
                f"{path}, line {number}: class {cells[0]} is not 0 to {len(names) - 1}."
            )
        xs, ys = values[::2], values[1::2]
        if not is_outline:
            xs, ys = ([middle - size / 2, middle + size / 2] for middle, size in (xs, ys))
        yield TrueBox(names[int(index)], (min(xs), min(ys), max(xs), max(ys)))
