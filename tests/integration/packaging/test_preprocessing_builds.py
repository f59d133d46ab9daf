"""A built archive prepares images as its weights' own library does, on every engine."""

import json

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.packaging.export.int8_recipes import to_int8
from servekit.packaging.export.openvino_graphs import from_torch, save_graph
from servekit.runtime.engines import open_engine
from servekit.runtime.engines.cuda_engine import CudaEngine
from servekit.runtime.engines.onnx_engine import OnnxEngine
from servekit.runtime.engines.openvino_engine import OpenVinoEngine
from servekit.runtime.loader import read_record
from servekit.runtime.record import ONNX_FILE, GpuOptions
from tests.support import save_pt2
from tests.weights import CAT, SMALL, own_scores, sensitive, served_scores, timm_transform

MEAN, STD = (0.6, 0.5, 0.3), (0.2, 0.3, 0.4)
SQUARE = {"height": 48, "width": 48}


def save_transformers(folder, processor):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    model = sensitive(transformers.ResNetForImageClassification(config))
    model.save_pretrained(folder.root / "saved")
    processor.save_pretrained(folder.root / "saved")
    return model


def test_a_processor_that_cannot_be_matched_fails_the_build_unless_overridden(folder):
    # With no crop, each photo keeps its shape.
    save_transformers(folder, transformers.ViTImageProcessor(size={"shortest_edge": 32}))
    network = {"weights": "saved", "engine": "torch"}
    with pytest.raises(UserError, match=r"differs from transformers' ViT.*the size differs"):
        served_scores(folder, network)
    assert served_scores(folder, network | {"preprocess": {"size": 32}})
    assert any("the YAML sets size" in line for line in folder.said)


def test_a_bgr_model_is_served_as_transformers_scores_it(folder):
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 56}, crop_size=SQUARE)
    model = save_transformers(folder, processor)
    with torch.inference_mode():
        expected = model(**processor(CAT, return_tensors="pt")).logits.softmax(1)[0].tolist()
    assert served_scores(folder, {"weights": "saved"}) == pytest.approx(expected, abs=2e-3)


def test_a_timm_folder_with_a_border(folder):
    config = {"crop_mode": "border", "crop_pct": 1.1, "input_size": (3, 48, 48)}
    module = sensitive(timm.create_model(SMALL, num_classes=3, pretrained_cfg_overlay=config))
    timm.models.save_for_hf(
        module, folder.root / "saved", {"label_names": list("abc")}, safe_serialization=True
    )
    assert json.loads((folder.root / "saved/config.json").read_text())["architecture"] == SMALL
    scores = served_scores(folder, {"weights": "saved", "engine": "torch"})
    assert scores == own_scores(module, timm_transform(module))


def save_onnx(path, weights, channels_last):
    depth = weights.shape[1]
    shape, axes = (f"8,8,{depth}", "1,2") if channels_last else (f"{depth},8,8", "2,3")
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 13]> g (float[N,{shape}] x) => (float[N,4] y) '
        f"{{ m = ReduceMean<axes=[{axes}], keepdims=0>(x)\n y = MatMul(m, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.T.copy(), "w"))
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("channels", "kind"),
    [("bgr", "pt2"), ("grey", "pt2"), ("bgr", "onnx"), ("grey", "onnx"), ("grey", "onnx nhwc")],
)
def test_every_engine_takes_the_same_channels(folder, tmp_path, channels, kind):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 1, 1, 3), np.uint8)
    batch, colours = np.tile(pixels, (1, 8, 8, 1)), pixels[:, 0, 0] / 255
    if channels == "bgr":
        preprocess = {"channels": "bgr", "mean": list(MEAN), "std": list(STD)}
        inputs = ((colours - MEAN) / STD)[:, ::-1]
    else:
        preprocess = {"mean": 0.4, "std": 0.2}
        inputs = (colours @ [[0.299], [0.587], [0.114]] - 0.4) / 0.2
    mix = sensitive(torch.nn.Conv2d(inputs.shape[1], 4, 1, bias=False))
    weights = mix.weight.detach().numpy()[:, :, 0, 0]
    file = folder.root / f"own.{kind.split()[0]}"
    if kind == "pt2":
        module = torch.nn.Sequential(mix, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        save_pt2(module, file, (2, inputs.shape[1], 8, 8))
    else:
        save_onnx(file, weights, channels_last="nhwc" in kind)
    folder.write("labels.txt", "a\nb\nc\nd")
    folder.define("own", {"weights": file.name, "labels": "labels.txt", "preprocess": preprocess})
    folder.build("own")
    Archive.read(folder.archive("own")).extract(tmp_path)
    graphs, record = tmp_path / "networks/model", read_record(tmp_path).networks["model"]

    engines = [open_engine(graphs, record, record.reference, 1)]
    if kind == "pt2":
        save_graph(from_torch(graphs / "fp32.pt2", record), graphs / "fp32.xml")
        cuda = CudaEngine(graphs / "fp32.pt2", record, 1, "cpu")
        assert cuda.speed_up(GpuOptions(), [batch]) == ["channels-last"]
        engines += [cuda, OpenVinoEngine(graphs / "fp32.xml", 1, 1)]
    else:
        engines.append(OnnxEngine(graphs / ONNX_FILE, 1, gpu=None))
    expected = inputs @ weights.T
    for engine in engines:
        np.testing.assert_allclose(engine.run(batch)[0], expected, atol=1e-4)
    if kind == "pt2":
        save_graph(to_int8(graphs / "fp32.xml", [batch]), graphs / "int8.xml")
        (output,) = OpenVinoEngine(graphs / "int8.xml", 1, 1).run(batch)
        np.testing.assert_allclose(output, expected, atol=0.05 * abs(expected).max())
