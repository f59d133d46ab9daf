"""The detectors of transformers and torchvision, against each library's own boxes."""

from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.detection import ssdlite
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

from servekit.common.errors import UserError
from servekit.tasks.detector.export import modules
from tests.support import encoded
from tests.weights import CAT

LAYERS = {
    f"{part}_{key}": size
    for part in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 1, "ffn_dim": 16}.items()
}
BY_SHORTER_SIDE = {"size": {"shortest_edge": 96, "longest_edge": 160}}
PADDED = {
    "size": {"max_height": 128, "max_width": 128},
    "pad_size": {"height": 128, "width": 128},
    "do_pad": True,
}


def save_transformers(folder, family, processor_keys):
    import transformers

    torch.manual_seed(0)
    keys = LAYERS | {"d_model": 16, "num_queries": 5, "num_labels": 3}
    if family == "RTDetr":
        stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
        backbone = transformers.RTDetrResNetConfig(embedding_size=8, layer_type="basic", **stages)
        keys |= {"encoder_in_channels": [8] * 3, "decoder_in_channels": [16] * 3}
        keys |= {"encoder_hidden_dim": 16, "initializer_range": 0.3}
    else:
        backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
        keys["init_std"] = 0.5
    config = getattr(transformers, f"{family}Config")(backbone_config=backbone, **keys)
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    processor = getattr(transformers, f"{family}ImageProcessor")(**processor_keys)
    for each in (model, processor):
        each.save_pretrained(folder.root / "saved")
    folder.define("own", {"weights": "saved"}, handler="detector", batchSize=4)
    return model, processor


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("Detr", BY_SHORTER_SIDE),
        ("ConditionalDetr", PADDED),
        ("RTDetr", {"size": {"height": 96, "width": 96}}),
    ],
    ids=["shorter side", "padded", "fixed batch"],
)
def test_a_transformers_detector_gives_the_librarys_boxes(folder, family, keys):
    model, processor = save_transformers(folder, family, keys)
    assert "openvino fp32" in folder.build("own").networks["model"].measured["ms_on_one_core"]
    assert any(line.startswith("results match transformers on 5") for line in folder.said)
    images = [CAT, CAT.rotate(180), CAT.crop((0, 0, 170, 299)), CAT.resize((1353, 900))]
    with folder.load("own") as served:
        replies = served.answer([encoded(each) for each in images], min_score=0)
        assert served.answer([encoded(CAT.resize((3000, 1)))])[0]["width"] == 3000
    for image, reply in zip(images, replies, strict=True):
        with torch.inference_mode():
            outputs = model(**processor(image, return_tensors="pt"))
        # The processor gives training its boxes as shares of the padded square.
        size = [max(image.size)] * 2 if keys is PADDED else image.size[::-1]
        (own,) = processor.post_process_object_detection(outputs, 0, [size])
        assert_has(reply, own, image.size, slack=0.01 * max(image.size), score_slack=0.02)


def test_a_build_whose_boxes_differ_from_the_librarys_is_refused(folder, monkeypatch):
    save_transformers(folder, "Detr", BY_SHORTER_SIDE)
    monkeypatch.setattr(modules, "has_antialiasing", lambda _: False)
    with pytest.raises(UserError, match="photo gets another result than in transformers"):
        folder.build("own")


def trained(model):
    """Fresh statistics would make every feature about 0."""
    for layer in model.backbone.modules():
        layer.momentum = 1
    with torch.no_grad():
        model.backbone.train()(model.eval().transform([to_tensor(CAT)] * 2)[0].tensors)
    return model.eval()


def assert_serves(folder, model, architecture, arguments, images=(CAT,)):
    torch.save({"model": model.state_dict()}, folder.root / "own.pth")
    network = {"architecture": f"torchvision:{architecture}", "arguments": arguments}
    folder.write("labels.txt", "background\na\nb")
    folder.define(
        "own", network | {"weights": "own.pth", "labels": "labels.txt"}, handler="detector"
    )
    folder.build("own")
    with folder.load("own") as served, torch.no_grad():
        for image in images:
            (reply,) = served.answer([encoded(image)], min_score=0)
            assert_has(reply, model([to_tensor(image)])[0], image.size)
        assert served.answer([encoded(CAT.resize((3000, 1)))])[0]["width"] == 3000


def test_a_torchvision_detector_gives_the_librarys_boxes(folder):
    torch.manual_seed(0)
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    arguments = {"box_detections_per_img": 5, "min_size": 128, "rpn_score_thresh": 0.0}
    arguments |= {"box_nms_thresh": 1.0, "rpn_post_nms_top_n_test": 9}
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **arguments)
    # In 32 bits, 128 / 293 * 293 rounds down to 127.
    assert_serves(folder, trained(model), name, arguments, [CAT, CAT.crop((0, 0, 451, 293))])


def test_ssdlite_loads_with_the_backbone_that_training_gives_it_by_default(folder, monkeypatch):
    def backbone(weights, **keys):  # with no download
        return torchvision.models.mobilenet_v3_large(**keys)

    torch.manual_seed(0)
    name, arguments = "ssdlite320_mobilenet_v3_large", {"detections_per_img": 5}
    with monkeypatch.context() as patched:
        patched.setattr(ssdlite, "mobilenet_v3_large", backbone)
        model = torchvision.models.get_model(name, num_classes=3, **arguments)
    assert_serves(folder, trained(model), name, arguments)


def test_a_detector_tuned_from_coco_v1_keeps_its_epsilon(folder):
    detection = torchvision.models.detection
    torch.manual_seed(0)
    body = torchvision.models.resnet50(norm_layer=partial(FrozenBatchNorm2d, eps=0.0))
    body.bn1.running_var.fill_(1e-6)
    body.bn1.weight.fill_(1e-4)
    arguments = {"min_size": 64, "box_detections_per_img": 5, "rpn_post_nms_top_n_test": 9}
    arguments |= {"box_score_thresh": 0.0, "box_nms_thresh": 1.0}
    backbone = detection.backbone_utils._resnet_fpn_extractor(body, 3)
    model = detection.FasterRCNN(backbone, 3, **arguments).eval()
    with pytest.raises(UserError, match=r"torchvision:fasterrcnn_resnet50_fpn\.COCO_V1"):
        assert_serves(folder, model, "fasterrcnn_resnet50_fpn", arguments)
    assert_serves(folder, model, "fasterrcnn_resnet50_fpn.COCO_V1", arguments)


def assert_has(reply, own, size, slack=0.5, score_slack=2e-3):
    assert len(reply["detections"]) >= len(own["scores"]) >= 5
    for score, label, box in zip(own["scores"], own["labels"], own["boxes"], strict=True):
        box = pytest.approx(box.numpy().clip(0, np.tile(size, 2)).tolist(), abs=slack)
        assert any(
            d["index"] == label and d["box"] == box and abs(d["score"] - score) < score_slack
            for d in reply["detections"]
        )
