"""A folder of images with true boxes, in COCO's JSON or in YOLO's text files."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.input_files import files_under, image_files
from servekit.runtime.messages import listed, quote
from servekit.runtime.types import Json
from servekit.tasks.datasets.labelled_images import fold

_NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")
_EDGE = 1.05  # tools let a box stick out a little


class TrueBox(NamedTuple):
    label: str
    box: tuple[float, float, float, float]  # left, top, right and bottom, as shares of the image
    is_crowd: bool = False


class Truth(NamedTuple):
    objects: list[TrueBox]
    size: tuple[int, int] | None = None  # of the image that was labelled, if the file says


def read_boxes(
    source: Path, labels: Sequence[str], warn: Callable[[str], None]
) -> dict[Path, Truth]:
    """`source` is a folder or a COCO file. Classes are matched to the model's `labels` by name.
    Returns nothing for a folder with no boxes."""
    folder = source.parent if source.is_file() else source
    jsons = [source] if source.is_file() else _with_suffix(folder, ".json")
    cocos = {path: fields for path in jsons if (fields := _coco_fields(path, path == source))}
    if len(cocos) > 1:
        raise UserError(
            f"{folder} has several COCO files: {listed(list(map(str, cocos)))}. Name one."
        )
    truths = _read_coco(*cocos.popitem(), folder) if cocos else _read_yolo(folder, labels, warn)
    own = {fold(label): label for label in labels}
    names = {each.label for truth in truths.values() for each in truth.objects}
    if unknown := sorted(name for name in names if fold(name) not in own):
        if len(unknown) == len(names):
            raise UserError(
                f"The model has none of the classes in {source}: {listed(unknown)}. Its own are "
                f"{listed(list(labels))}."
            )
        warn(f"Classes left out, as the model has no such label: {listed(unknown, 20)}")
    for truth in truths.values():
        known = (each for each in truth.objects if fold(each.label) in own)
        truth.objects[:] = [each._replace(label=own[fold(each.label)]) for each in known]
    return truths if names else {}


def _with_suffix(folder: Path, suffix: str) -> list[Path]:
    return [path for path in files_under(folder) if path.suffix.lower() == suffix]


def _coco_fields(path: Path, is_named: bool) -> Json | None:
    try:
        fields = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(fields, dict) and {"images", "annotations", "categories"} <= fields.keys():
        return fields
    if is_named:
        raise UserError(
            f"{path} is not in COCO's format: it needs images, annotations and categories."
        )
    return None


def _read_coco(path: Path, fields: Json, folder: Path) -> dict[Path, Truth]:
    # COCO's own layout has the file in annotations/, beside the folders of images.
    root = folder.resolve().parent if folder.resolve().name == "annotations" else folder
    by_name = defaultdict(list)
    for file in image_files(root):
        by_name[file.name].append(file)

    def find(written: str) -> Path:
        parts = Path(written.replace("\\", "/")).parts
        if (beside := path.parent.joinpath(*parts)).is_file():
            return beside
        found = by_name[parts[-1]]
        found = [each for each in found if each.parts[-len(parts) :] == parts] or found
        if len(found) != 1:
            raise UserError(f"{path} names {written}, and {root} has {len(found)} such files.")
        return Path(found[0])

    try:
        names = {each["id"]: str(each["name"]) for each in fields["categories"]}
        sizes = {each["id"]: (each["width"], each["height"]) for each in fields["images"]}
        truths = {key: Truth([], size) for key, size in sizes.items()}
        for each in fields["annotations"]:
            (x, y, across, down), (width, height) = each["bbox"], sizes[each["image_id"]]
            box = x / width, y / height, (x + across) / width, (y + down) / height
            if not all(map(math.isfinite, box)):
                raise ValueError(f"the bbox {each['bbox']}")
            found = TrueBox(names[each["category_id"]], box, bool(each.get("iscrowd")))
            truths[each["image_id"]].objects.append(found)
        return {find(each["file_name"]): truths[each["id"]] for each in fields["images"]}
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"{path} is not whole ({error!r}). Each image needs id, file_name, width and height, "
            "and each annotation a bbox with a listed image_id and category_id."
        ) from None


def _read_yolo(
    folder: Path, labels: Sequence[str], warn: Callable[[str], None]
) -> dict[Path, Truth]:
    files = {image: _label_file(image) for image in image_files(folder)}
    if not any(files.values()):
        return {}
    if (names := _class_names(folder)) is None:
        warn(f"{folder} has no data.yaml or classes.txt, so its class numbers are the model's own.")
    if bare := [str(image) for image, file in files.items() if not file]:
        warn(f"Images with no label file count as having no objects: {listed(bare)}")
    return {
        image: Truth(list(_yolo_rows(file, names or labels)) if file else [])
        for image, file in files.items()
    }


def _label_file(image: Path) -> Path | None:
    """Beside the image, or at the same place with `labels` for the last `images`."""
    folders, parts = [image.parent], list(image.parent.absolute().parts)
    if places := [place for place, part in enumerate(parts) if part.lower() == "images"]:
        before, after = parts[: places[-1]], parts[places[-1] + 1 :]
        folders += [Path(*before, name, *after) for name in ("labels", "Labels")]
    folders.append(image.parent / "labels")
    files = (each / f"{image.stem}{suffix}" for each in folders for suffix in (".txt", ".TXT"))
    return next(filter(Path.is_file, files), None)


def _class_names(folder: Path) -> list[str] | None:
    """A split, such as images/val, has its names further up."""
    places = [folder, folder / "labels", *folder.resolve().parents[:2]]
    path = next((p for each in places for n in _NAME_FILES if (p := each / n).is_file()), None)
    if path is None:
        return None
    if path.suffix not in (".yaml", ".yml"):
        return [line.strip() for line in read_text(path).splitlines() if line.strip()]
    try:
        names = yaml.load(read_text(path), yaml.BaseLoader)["names"]  # `no` and `1` stay text
        return names if isinstance(names, list) else [names[str(n)] for n in range(len(names))]
    except (yaml.YAMLError, LookupError, TypeError):
        raise UserError(f"{path}: expected `names`, with each class's name in order.") from None


def _yolo_rows(path: Path, names: Sequence[str]) -> Iterator[TrueBox]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.split()):
            continue
        try:
            index, *values = map(float, cells)
        except ValueError:
            index, values = math.nan, []
        is_outline = len(values) >= 6 and len(values) % 2 == 0
        if not ((len(values) == 4 or is_outline) and all(abs(each) <= _EDGE for each in values)):
            raise UserError(
                f"{path}, line {number}: expected a class number, and the box's centre, width and "
                f"height as shares of the image, such as `0 0.5 0.5 0.2 0.1`, not {quote(line)}."
            )
        if index not in range(len(names)):
            raise UserError(
                f"{path}, line {number}: class {cells[0]} is not 0 to {len(names) - 1}."
            )
        xs, ys = values[::2], values[1::2]
        if not is_outline:
            xs, ys = ([middle - size / 2, middle + size / 2] for middle, size in (xs, ys))
        yield TrueBox(names[int(index)], (min(xs), min(ys), max(xs), max(ys)))
