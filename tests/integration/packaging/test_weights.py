"""Each source of weights gives an archive that answers as the original model does."""

import json

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.runtime.engines import adapted, open_engine
from servekit.runtime.engines.checking import Probe, distance
from servekit.runtime.engines.onnx_engine import OnnxEngine
from servekit.runtime.loader import read_record
from servekit.runtime.record import ONNX_FILE
from tests.support import (
    COLOURS,
    UNIT_PREPROCESS,
    colour_network,
    plain,
    save_pt2,
)
from tests.weights import CAT, SMALL, own_scores, sensitive, served_scores, timm_transform


def save_colour_onnx(path, batch, channels_last):
    shape = [batch, 32, 32, 3] if channels_last else [batch, 3, 32, 32]
    nodes = [
        helper.make_node(
            "ReduceMean", ["x"], ["m"], axes=[1, 2] if channels_last else [2, 3], keepdims=0
        ),
        helper.make_node("MatMul", ["m", "w"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "colours",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, 3])],
        [numpy_helper.from_array(10 * np.eye(3, dtype=np.float32), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, path, save_as_external_data=True, location="numbers.data", size_threshold=0)


def best_labels(folder, name, colours):
    with folder.load(name) as model:
        replies = model.answer([plain(colour) for colour in colours])
    return [reply["predictions"][0]["label"] for reply in replies]


def assert_onnx_copy_agrees(archive, unpacked):
    """The graph for a GPU, on ONNX Runtime's CPU provider."""
    Archive.read(archive).extract(unpacked)
    for name, record in read_record(unpacked).networks.items():
        graphs = unpacked / "networks" / name
        copy = adapted(OnnxEngine(graphs / ONNX_FILE, 1, gpu=None), record)
        (image,) = Probe.read(graphs).inputs
        batch = np.stack([image[0], image[0] * [1, 0.6, 0.2]]).astype(np.uint8)
        expected = open_engine(graphs, record, record.reference, 1).run(batch)
        for output, wanted in zip(copy.run(batch), expected, strict=True):
            assert output.dtype == wanted.dtype
            assert distance(output, wanted) < 0.01


def test_ocrs_graphs_for_a_gpu_answer_as_those_for_the_cpu(checkout, tmp_path):
    assert_onnx_copy_agrees(checkout.archive("ocr"), tmp_path)


@pytest.mark.parametrize(
    ("file", "name", "arguments"),
    [("weights.safetensors", SMALL, {}), ("checkpoint.pth", "test_vit", {"depth": 1})],
)
def test_a_state_dict_with_an_architecture(folder, file, name, arguments):
    module = sensitive(timm.create_model(name, num_classes=3, **arguments))
    save_file(module.state_dict(), folder.root / "weights.safetensors")
    wrapped = {f"module.{key}": value for key, value in module.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, folder.root / "checkpoint.pth")
    folder.write("labels.txt", "a\nb\nc")
    network = {"weights": file, "architecture": name, "labels": "labels.txt", "engine": "torch"}
    network["arguments"] = arguments
    assert served_scores(folder, network) == own_scores(module, timm_transform(module))

    folder.write("labels.txt", "a\nb")
    with pytest.raises(UserError, match=f"does not fit a {name} with 2 labels"):
        folder.build("own")


def test_torchvision_weights_come_with_their_own_preprocessing(folder, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    module = sensitive(torchvision.models.squeezenet1_1())
    # Put where torchvision keeps its downloads, so that no network is needed.
    monkeypatch.setenv("TORCH_HOME", str(folder.root))
    cached = folder.write(f"hub/checkpoints/{weights.url.rpartition('/')[2]}", b"")
    torch.save(module.state_dict(), cached)
    scores = served_scores(folder, {"weights": "torchvision:squeezenet1_1"})
    assert scores == own_scores(module, weights.transforms())


def test_a_transformers_folder(folder):
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    model = sensitive(transformers.ResNetForImageClassification(config))
    model.save_pretrained(folder.root / "saved")
    recipe = {"size": {"shortest_edge": 64}, "crop_pct": 0.875, "resample": 3}
    kind = {"image_processor_type": "ConvNextImageProcessor"}
    folder.write("saved/preprocessor_config.json", json.dumps(recipe | kind))
    processor = transformers.AutoImageProcessor.from_pretrained(folder.root / "saved")
    with torch.inference_mode():
        expected = model(**processor(CAT, return_tensors="pt")).logits.softmax(1)[0].tolist()
    assert served_scores(folder, {"weights": "saved"}) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("batch", "channels_last"), [("n", False), (2, True)])
def test_onnx(folder, batch, channels_last):
    save_colour_onnx(folder.root / "own.onnx", batch, channels_last)
    folder.define_colours(network={"weights": "own.onnx"})
    folder.build("colours")
    assert best_labels(folder, "colours", COLOURS) == COLOURS
    assert_onnx_copy_agrees(folder.archive("colours"), folder.root / "unpacked")

    (folder.root / "numbers.data").unlink()
    with pytest.raises(UserError, match=r"numbers\.data\. Copy that too"):
        folder.build("colours")


def test_a_program_exported_for_one_image_takes_batches(folder):
    folder.define_colours(batchSize=4)
    save_pt2(colour_network(), folder.root / "colours.pt2", (1, 3, 32, 32), any_batch=False)
    folder.build("colours")
    assert best_labels(folder, "colours", COLOURS) == COLOURS


def test_a_program_exported_in_training_mode_is_refused(folder):
    folder.define_colours()
    module = torch.nn.Sequential(torch.nn.BatchNorm2d(3), colour_network()).train()
    save_pt2(module, folder.root / "colours.pt2")
    with pytest.raises(UserError, match=r"model\.eval"):
        folder.build("colours")


@pytest.mark.parametrize(
    ("network", "words"),
    [
        ({"preprocess": {"size": 32}}, "don't say their mean and std"),
        ({"preprocess": UNIT_PREPROCESS | {"size": 64}}, "takes only size"),
        ({"labels": "imagenet"}, "1000 labels, and the network gives 3"),
        ({"weights": "random", "architecture": "resnet81"}, "Did you mean 'resnet18'"),
        ({"weights": "torchvision:resnet18.v9"}, "resnet18 has no V9"),
    ],
)
def test_what_does_not_fit_is_explained(folder, network, words):
    folder.define_colours(network=network)
    with pytest.raises(UserError, match=words):
        folder.build("colours")
