"""Each kind of detector's weights, against true boxes or the library's own output."""

import json

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from servekit.common.errors import UserError
from servekit.tasks.detector import TASK
from tests.detectors import LAYOUTS, SIZE, ColourFinder, define_finder, save_onnx, scene
from tests.support import encoded
from tests.weights import CAT

BOXES = {"red": [240, 120, 720, 600], "blue": [960, 480, 1800, 1080]}


def boxes_in(reply):
    return {each["label"]: pytest.approx(each["box"], abs=21) for each in reply["detections"]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_yolo_boxes_are_in_the_image_as_a_viewer_shows_it(folder, layout):
    define_finder(folder, layout=layout, batchSize=4)
    folder.build("finder")
    assert f"outputs: {layout}; input: letterbox, 96 x 96" in folder.said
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


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr"])
def test_a_transformers_detector_gives_the_librarys_boxes(folder, family):
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 5}
    sizes |= {
        f"{part}_{key}": 1
        for part in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, num_labels=3, init_std=0.5, **sizes
    )
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    processor = getattr(transformers, f"{family}ImageProcessor")(
        size={"shortest_edge": 96, "longest_edge": 160}
    )
    for each in (model, processor):
        each.save_pretrained(folder.root / "saved")
    folder.define("own", {"weights": "saved"}, handler="detector")
    assert folder.build("own").networks["model"].measured["ms_on_one_core"].keys() >= {
        "openvino fp32"
    }
    with folder.load("own") as served:
        for image in (CAT.resize((144, 96)), CAT.resize((96, 128))):
            (reply,) = served.answer([encoded(image)], min_score=0)
            with torch.inference_mode():
                outputs = model(**processor(image, return_tensors="pt"))
            keys = {} if family == "Detr" else {"top_k": 15}
            (own,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]], **keys)
            assert_same(reply, own, image.size)


def test_a_torchvision_detector_gives_the_librarys_boxes(folder):
    torch.manual_seed(0)
    name, arguments = (
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        {
            "box_detections_per_img": 5,
            "min_size": 128,
            "rpn_score_thresh": 0.0,
            "box_nms_thresh": 1.0,
            "rpn_post_nms_top_n_test": 9,
        },
    )
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **arguments)
    pixels = torchvision.transforms.functional.to_tensor(CAT)
    for layer in model.backbone.modules():  # fresh statistics would make every feature about 0
        layer.momentum = 1
    with torch.no_grad():
        prepared = model.eval().transform([pixels])[0].tensors
        model.backbone.train()(prepared)
        (own,) = model.eval()([pixels])
    torch.save({"model": model.state_dict()}, folder.root / "own.pth")
    network = {"weights": "own.pth", "architecture": f"torchvision:{name}", "arguments": arguments}
    folder.write("labels.txt", "background\na\nb")
    folder.define("own", network | {"labels": "labels.txt"}, handler="detector")
    folder.build("own")
    with folder.load("own") as served:
        assert_same(served.answer([encoded(CAT)], min_score=0)[0], own, CAT.size)
        assert served.answer([encoded(CAT.resize((3000, 1)))])[0]["width"] == 3000


def assert_same(reply, own, size):
    order = own["scores"].argsort(descending=True, stable=True)
    assert len(order) >= 5
    found = reply["detections"]
    assert [each["score"] for each in found] == pytest.approx(
        own["scores"][order].tolist(), abs=2e-3
    )
    for score, label, box in zip(own["scores"], own["labels"], own["boxes"], strict=True):
        box = pytest.approx(box.numpy().clip(0, np.tile(size, 2)).tolist(), abs=0.5)
        assert any(
            d["index"] == label and d["box"] == box and abs(d["score"] - score) < 2e-3
            for d in found
        )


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
