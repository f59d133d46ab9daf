"""A folder of images with true boxes, in COCO's JSON or in YOLO's text files."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.input_files import files_under, image_files
from servekit.runtime.messages import listed
from servekit.runtime.types import Json
from servekit.tasks.datasets.labelled_images import fold
from servekit.tasks.detector.true_boxes import TrueBox, Truth
from servekit.tasks.detector.yolo import read_yolo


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
    truths = _read_coco(*cocos.popitem(), folder) if cocos else read_yolo(folder, labels, warn)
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
