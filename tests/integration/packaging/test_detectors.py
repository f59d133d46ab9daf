"""Detectors that are exported graphs, against true boxes."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from servekit.common.errors import UserError
from servekit.tasks.detector import TASK
from tests.detectors import LAYOUTS, SIZE, Changed, ColourFinder, define_finder, save_onnx, scene
from tests.support import COLOURS, colour_network, encoded, plain

BOXES = {"red": [240, 120, 720, 600], "blue": [960, 480, 1800, 1080]}


def boxes_in(reply):
    return {each["label"]: pytest.approx(each["box"], abs=21) for each in reply["detections"]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_yolo_boxes_are_in_the_image_as_a_viewer_shows_it(folder, layout):
    define_finder(folder, layout=layout, batchSize=4)
    folder.build("finder")
    assert f"outputs: {layout}; input: letterbox, 96 x 96, no antialiasing" in folder.said
    upright, exif = scene((1920, 1200), **BOXES), Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(
        upright.rotate(90, expand=True), "JPEG", exif=exif, subsampling=0, quality=99
    )
    with folder.load("finder") as model:
        *replies, blank = model.answer([encoded(upright), sideways, encoded(scene((3, 900)))])
        (blue,) = model.answer([sideways], labels="blue, green", max_detections=1)
        (refused,) = model.answer([sideways], labels=["pink"])
    for reply in replies:
        assert (reply["width"], reply["height"], len(reply["detections"])) == (1920, 1200, 2)
        assert boxes_in(reply) == BOXES
    assert blank["detections"] == []
    assert list(boxes_in(blue)) == ["blue"]
    assert "no label is 'pink'" in str(refused)


def test_outputs_that_would_be_misread_are_refused(folder):
    class Normalised(ColourFinder):
        def forward(self, pixels):
            return super().forward(pixels) / SIZE

    define_finder(folder, network={"labels": "two.txt"})
    folder.write("two.txt", "a\nb\nc\nd\ne")
    with pytest.raises(UserError, match="there are 5 labels, and no known layout"):
        folder.build("finder")
    folder.write("two.txt", "a\nb\nc")
    save_onnx(Normalised(LAYOUTS[0]), folder.root / "finder.onnx")
    with pytest.raises(UserError, match="on another scale"):
        folder.build("finder")


NAMES = dict(enumerate(COLOURS))
TO_SHARES = torch.tensor([SIZE] * 4 + [1, 1])


def centred(rows):
    return torch.cat([(rows[..., :2] + rows[..., 2:4]) / 2, rows[..., 2:4] - rows[..., :2]], 2)


def as_queries(rows):
    """Each colour's logits and its box, as the DETR family gives them."""
    return 20 * rows[..., 4:5] * torch.eye(3) - 10, centred(rows).clamp(0) / SIZE


def with_values(count, axis):
    return lambda rows: torch.cat([rows, *[0 * rows.narrow(axis, 0, 1) + 7] * count], axis)


def served_boxes(folder, module, network=None, copies=1, **saved):
    save_onnx(module, folder.root / "own.onnx", **saved)
    folder.define("own", {"weights": "own.onnx"} | (network or {}), handler="detector", batchSize=4)
    folder.build("own")
    with folder.load("own") as model:
        return [boxes_in(n) for n in model.answer([encoded(scene((1920, 1200), **BOXES))] * copies)]


RF_DETR = {
    "task": "detect",
    "input_shape": [1, 3, SIZE, SIZE],
    "outputs": {"pred_logits": "labels"},
    "means": [0, 0, 0],
    "stds": [1, 1, 1],
    "resize_antialias": False,
    "class_id_to_name": {0: "red", 2: "blue"},
    "num_classes": 2,
}
EXPORTS = {
    "pose": ("yolo columns", with_values(4, 1), {"task": "pose", "kpt_shape": [2, 2]}),
    "pose with nms": ("final", with_values(4, 2), {"task": "pose", "kpt_shape": [2, 2]}),
    "segment": (
        "yolo columns",
        lambda rows: (with_values(2, 1)(rows), rows[:, :2, :9, None]),
        {"task": "segment"},
    ),
    "rt-detr": (
        "final",
        lambda rows: torch.cat([centred(rows) / SIZE, rows[..., 4:]], 2),
        {"task": "detect", "head": "RTDETRDecoder"},
    ),
    "shares": ("final", lambda rows: rows / TO_SHARES, {}),
    # Only the scene has a blue object, so the build sees no box.
    "unseen shares": ("final", lambda rows: rows / TO_SHARES * (rows[:, 2:, 4:5] > 0), {}),
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_an_export_gives_true_boxes(folder, kind):
    layout, change, metadata = EXPORTS[kind]
    assert served_boxes(folder, Changed(layout, change), names=NAMES, **metadata) == [BOXES]


def test_rf_detrs_metadata_gives_the_labels_and_the_preprocessing(folder):
    module = Changed("final", lambda rows: as_queries(rows)[::-1])
    save_onnx(module, folder.root / "own.onnx")
    logits = onnx.load(folder.root / "own.onnx").graph.output[1].name
    metadata = json.dumps(RF_DETR | {"outputs": {"pred_logits": logits}})
    assert served_boxes(folder, module, rfdetr_inference=metadata) == [BOXES]
    assert "outputs: sigmoid queries; input: stretch, 96 x 96, no antialiasing" in folder.said


def test_a_detr_graph_needs_its_preprocessing(folder):
    module = Changed("final", as_queries)
    with pytest.raises(UserError, match="preprocess: this graph has the outputs of the DETR"):
        served_boxes(folder, module, names=NAMES)
    assert served_boxes(folder, module, {"preprocess": {"mean": 0, "std": 1}}, names=NAMES) == [
        BOXES
    ]
    assert "outputs: sigmoid queries; input: stretch, 96 x 96" in folder.said


@pytest.mark.parametrize("layout", ["final", "yolo columns"])
def test_every_image_of_a_batch_gets_its_boxes_where_the_export_fills_one_row(folder, layout):
    module = Changed(layout, lambda rows: torch.cat([rows[:1], 0 * rows[1:]]))
    assert served_boxes(folder, module, copies=3, names=NAMES, free_axes=[0]) == [BOXES] * 3


def test_a_yolo_of_any_size_is_padded_only_to_its_stride(folder):
    class AnySize(ColourFinder):
        def forward(self, pixels):
            return super().forward(
                torch.nn.functional.pad(pixels, (0, SIZE, 0, SIZE))[..., :SIZE, :SIZE]
            )

    keys = {"names": NAMES, "imgsz": [SIZE, SIZE], "stride": 32, "free_axes": [0, 2, 3]}
    assert served_boxes(folder, AnySize(LAYOUTS[0]), **keys) == [BOXES]
    with folder.load("own") as model:
        assert model.pipeline.handler.fitter.fit(scene((1920, 1200)))[0].shape == (64, 96, 3)


@pytest.mark.parametrize(
    ("task", "handler", "advice"),
    [
        ("obb", "detector", "is for oriented boxes"),
        ("classify", "detector", "Use `handler: classifier`"),
        ("detect", "classifier", "Use `handler: detector`"),
    ],
)
def test_an_export_for_another_task_is_refused(folder, task, handler, advice):
    save_onnx(ColourFinder(LAYOUTS[0]), folder.root / "own.onnx", names=NAMES, task=task)
    folder.define("own", {"weights": "own.onnx"}, handler=handler)
    with pytest.raises(UserError, match=advice):
        folder.build("own")


def test_a_classifiers_export_has_its_labels_or_is_asked_for_them(folder):
    save_onnx(
        colour_network(), folder.root / "own.onnx", 32, names=NAMES, task="classify", imgsz=32
    )
    folder.define("own", {"weights": "own.onnx"})
    folder.build("own")
    with folder.load("own") as model:
        assert model.answer([plain("blue")])[0]["predictions"][0]["label"] == "blue"
    save_onnx(colour_network(), folder.root / "own.onnx", 32)
    folder.define("own", {"weights": "own.onnx", "preprocess": {"mean": 0, "std": 1}})
    with pytest.raises(UserError, match="labels: these weights have no labels"):
        folder.build("own")


@pytest.mark.parametrize("is_labelled", [True, False])
def test_int8_is_gated_and_evaluated_by_boxes(folder, is_labelled):
    rng, coco = np.random.default_rng(0), {"images": [], "annotations": []}
    for number in range(40):
        left, top = rng.integers(0, 90, 2).tolist()
        image = scene((192 + number, 192), green=[left, top, left + 100, top + 100])
        folder.write(f"set/{number}.png", encoded(image))
        coco["images"].append(
            {"id": number, "file_name": f"{number}.png", "width": image.width, "height": 192}
        )
        coco["annotations"].append(
            {"image_id": number, "category_id": 5, "bbox": [left, top, 100, 100]}
        )
    if is_labelled:
        folder.write(
            "set/boxes.json", json.dumps(coco | {"categories": [{"id": 5, "name": "green"}]})
        )
    define_finder(folder, network={"precision": "int8", "calibration": "set"})
    finding = folder.build("finder").networks["model"].measured["accuracy"]
    assert ("mAP on 30 held-out images" if is_labelled else "60 of the 60 boxes") in finding
    with folder.load("finder") as model:
        if is_labelled:
            assert TASK.evaluate(model, folder.root / "set", iter).scores["mAP"].value > 0.9
        else:
            with pytest.raises(UserError, match="has no boxes"):
                TASK.evaluate(model, folder.root / "set", iter)
        good = {p: model.answer([p.read_bytes()])[0] for p in (folder.root / "set").glob("*.png")}
    missing_some = good | {path: good[path] | {"detections": []} for path in list(good)[:10]}
    assert not TASK.judge(folder.root / "set", ["green"], good, missing_some, "int8").passed
