"""Reading true boxes, and scoring detections against them."""

import json
from pathlib import Path

import pytest

from servekit.common.errors import UserError
from servekit.tasks.detector import TASK
from servekit.tasks.detector.datasets import read_boxes
from servekit.tasks.detector.scoring import MeanAveragePrecision
from servekit.tasks.detector.true_boxes import TrueBox, Truth
from tests.support import Folder

LABELS = ["N/A", "cat", "traffic light"]
COCO = {
    "images": [{"id": 7, "file_name": "a.png", "width": 200, "height": 100}],
    "categories": [{"id": 1, "name": "Traffic_Light"}, {"id": 2, "name": "cat"}],
    "annotations": [{"image_id": 7, "category_id": 1, "bbox": [50, 25, 100, 50]}],
}
ROW = "0 0.5 0.5 0.5 0.5\r\n\r\n"


def read(root, files):
    warnings = []
    for name, content in files.items():
        Folder(root).write(name, content)
    return read_boxes(root, LABELS, warnings.append), warnings


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": "", "boxes.JSON": "\ufeff" + json.dumps(COCO), "other.json": "[]"},
        {"val/a.png": "", "annotations/val.json": json.dumps(COCO)},
        {"a.png": "", "a.txt": ROW, "classes.txt": "traffic light\ncat\n"},
        {"images/val/a.png": "", "labels/val/a.txt": ROW, "data.yaml": "names: [traffic light]"},
        {
            "a.png": "",
            "a.txt": "1 .25 .25 .75 .25 .5 .75",
            "data.yaml": "names: {0: no, 1: traffic light}",
        },
        {"a.png": "", "a.txt": "2 .5 .5 .5 .5 .4 .4 1 0 0 0", "obj.names": "\n".join(LABELS)},
        {
            "a.png": "",
            "a.txt": "0 .5 .5 .5 .5 .4 .4 .6 .6",
            "data.yaml": "names: [traffic light]\nkpt_shape: [2, 2]",
        },
    ],
)
def test_every_layout_gives_the_same_box_by_its_classs_name(tmp_path, files):
    truths, warnings = read(tmp_path, files)
    ((path, truth),) = truths.items()
    assert (path.name, warnings) == ("a.png", [])
    assert truth.objects == [TrueBox("traffic light", (0.25, 0.25, 0.75, 0.75))]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.txt": "1 50 25 100 50"}, "line 1: expected a class number.*shares of the image"),
        ({"a.txt": "\n3 0.5 0.5 0.1 0.1"}, "line 2: class 3 is not 0 to 2"),
        ({"a.txt": ROW, "data.yaml": "names: [cat]\nval: gone"}, "`val` is gone"),
        ({"a.txt": ROW, "classes.txt": "dog"}, "none of the classes"),
        ({"a.json": json.dumps(COCO), "b.json": json.dumps(COCO)}, "several COCO files"),
        ({"a.json": json.dumps(COCO | {"categories": []})}, "is not whole"),
        ({"a.json": json.dumps(COCO).replace("a.png", "b.png")}, "has 0 such files"),
    ],
)
def test_a_bad_set_is_named(tmp_path, files, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, {"a.png": ""} | files)


@pytest.mark.parametrize(
    "keys",
    [
        "val: valid/images",
        "val: ../valid/images",
        "path: /content/set\nval: [valid/images]",
        "val: C:\\data\\set\\valid\\images",
        "val: val.txt",
    ],
)
def test_only_the_validation_split_is_read(tmp_path, keys):
    files = {f"{split}/images/a.png": "" for split in ("train", "valid")}
    files |= {f"{split}/labels/a.txt": ROW for split in ("train", "valid")}
    files |= {"data.yaml": f"names: [cat]\n{keys}", "val.txt": "./valid/images/a.png\n"}
    truths, warnings = read(tmp_path, files)
    assert list(truths) == [tmp_path / "valid/images/a.png"]
    assert "Only the 1 images of `val`" in warnings[0]
    assert list(read(tmp_path / "train", {})[0]) == [tmp_path / "train/images/a.png"]


def reply(*boxes, label="cat"):
    found = [{"label": label, "score": 0.9 - n / 10, "box": box} for n, box in enumerate(boxes)]
    return {"width": 100, "height": 100, "detections": found}


def test_mean_average_precision_by_hand():
    paths = [Path(str(number)) for number in range(8)]
    truths = {path: Truth([TrueBox("cat", (0, 0, 0.5, 0.5))]) for path in paths}

    def score(*boxes, count=8):
        return MeanAveragePrecision(truths, dict.fromkeys(paths[:count], reply(*boxes)))

    assert score([0, 0, 50, 50]).value == pytest.approx(1)
    assert score([0, 0, 50, 36]).value == pytest.approx(0.5)  # an IoU of 0.72 passes 5 of the 10
    assert score([60, 60, 99, 99], [0, 0, 50, 50]).value == pytest.approx(0.5)
    assert score().value == 0
    half = score([0, 0, 50, 50], count=4).intervals()["mAP"]
    assert half.low < 0.2 < half.value == pytest.approx(51 / 101)


def test_boxes_for_a_sideways_image_are_refused():
    truths = {Path("a"): Truth([TrueBox("cat", (0, 0, 1, 1))], (50, 100))}
    with pytest.raises(UserError, match="EXIF"):
        MeanAveragePrecision(truths, {Path("a"): reply()})


def test_agreement_matches_each_box_once_in_either_format():
    box, stock = [0, 0, 50, 50], [{"cat": [1, 1, 50, 50], "score": 0.8}]
    assert TASK.agreement(reply(box), stock) == TASK.agreement(reply(), []) == 1
    assert TASK.agreement(reply(box, box), stock) == pytest.approx(2 / 3)
    assert TASK.agreement(reply(box, label="dog"), stock) == 0
