"""Each kind of embedder's weights, against the library's own vector."""

import json

import numpy as np
import pytest
import timm
import torch

from servekit.common.errors import UserError
from servekit.tasks.embedder import TASK, vector_of
from tests.detectors import save_onnx
from tests.support import UNIT_PREPROCESS, colour_network, encoded, plain, save_pt2
from tests.weights import CAT, SMALL, sensitive, suggested_keys, timm_transform


def assert_serves(folder, network, expected):
    folder.define("own", network, handler="embedder")
    folder.build("own")
    with folder.load("own") as model:
        (unit,) = model.answer([encoded(CAT)])
        (raw,) = model.answer([encoded(CAT)], normalize=False, encoding="base64")
    expected = expected.detach().flatten().numpy()
    assert np.linalg.norm(vector_of(raw) - expected) < 0.01 * np.linalg.norm(expected)
    assert unit["embedding"] == pytest.approx(
        vector_of(raw) / np.linalg.norm(vector_of(raw)), abs=1e-6
    )


def test_a_checkpoints_last_layer_is_left_out_or_kept_as_the_yaml_says(folder):
    module = sensitive(timm.create_model(SMALL, num_classes=16))
    torch.save(module.state_dict(), folder.root / "own.pth")
    network, pixels = (
        {"weights": "own.pth", "architecture": SMALL},
        timm_transform(module)(CAT)[None],
    )
    with pytest.raises(UserError, match="has a last layer, fc, with 16 outputs") as refusal:
        assert_serves(folder, network, None)
    keys = suggested_keys(refusal.value)
    assert_serves(folder, network | {"head": keys["head"]}, module(pixels))
    module.reset_classifier(0)
    assert_serves(folder, network | {"ignore": keys["ignore"]}, module(pixels))


@pytest.mark.parametrize("kind", ["ViTModel", "ViTForImageClassification"])
def test_a_transformer_pools_as_its_weights_do(folder, kind):
    import transformers

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = sensitive(getattr(transformers, kind)(transformers.ViTConfig(image_size=32, **sizes)))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for each in (model, processor):
        each.save_pretrained(folder.root / "saved")
    outputs = model.base_model(**processor(CAT, return_tensors="pt"))
    expected = outputs.pooler_output if kind == "ViTModel" else outputs.last_hidden_state[:, 0]
    assert_serves(folder, {"weights": "saved"}, expected)


def test_clips_image_half_keeps_its_projection(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(image_size=32, patch_size=8, projection_dim=7, **sizes)
    model = sensitive(transformers.CLIPVisionModelWithProjection(config))
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    model.save_pretrained(folder.root / "saved")

    def save(processor):  # as a processor of images and text is saved
        settings = {"image_processor": json.loads(processor.to_json_string())}
        folder.write("saved/processor_config.json", json.dumps(settings))

    for mean in (0.2, 0.8):  # the second build must notice the change
        processor.image_mean = [mean] * 3
        save(processor)
        expected = model(**processor(CAT, return_tensors="pt")).image_embeds
        assert_serves(folder, {"weights": "saved"}, expected)
        assert any(line.startswith("results match transformers'") for line in folder.said)


@pytest.mark.parametrize(("outputs", "is_projection"), [(512, True), (7, False)])
def test_timms_clip_keeps_its_projection_and_loses_a_classifier(folder, outputs, is_projection):
    sizes = {"embed_dim": 16, "depth": 1, "num_heads": 2}
    module = timm.create_model("vit_base_patch32_clip_224.openai", num_classes=outputs, **sizes)
    sensitive(module).head.bias.data.normal_()
    timm.models._hub.save_for_hf(module, folder.root / "saved", model_args=sizes)
    if not is_projection:
        module.reset_classifier(0)
    assert_serves(folder, {"weights": "saved"}, module(timm_transform(module)(CAT)[None]))


def test_a_graph_with_no_pooled_output_is_refused(folder):
    save_onnx(colour_network()[:1], folder.root / "own.onnx", size=32)
    folder.define("own", {"weights": "own.onnx", "preprocess": UNIT_PREPROCESS}, handler="embedder")
    with pytest.raises(UserError, match="with its pooling inside"):
        folder.build("own")


def test_int8_is_gated_by_neighbours_and_recall_counts_each_query(folder):
    rng = np.random.default_rng(0)
    for number in range(60):
        colour = rng.integers(0, 90, 3) + 160 * np.eye(3, dtype=int)[number % 3]
        folder.write(f"set/class {number % 3}/{number}.png", plain(tuple(colour.tolist())))
    folder.write("set/class 0/astray.png", plain((0, 250, 250)))
    folder.write("set/lonely/a.png", plain("white"))
    save_pt2(module := colour_network(), folder.root / "own.pt2")
    network = {"weights": "own.pt2", "preprocess": UNIT_PREPROCESS, "precision": "int8"}
    folder.define("own", network | {"calibration": "set"}, handler="embedder")
    assert "nearest neighbours" in folder.build("own").networks["model"].measured["accuracy"]
    with folder.load("own") as model:
        found = TASK.evaluate(model, folder.root / "set", iter)
    assert found.scores["recall@1"].value == pytest.approx(60 / 61)
    assert "alone in their class are not queries: 1" in found.warnings[0]

    # The colour becomes a small difference between large numbers, which 8 bits can't hold.
    module[0].weight.data = (1000 + torch.eye(3)).reshape(3, 3, 1, 1)
    module.append(torch.nn.Linear(3, 3, bias=False))[-1].weight.data = torch.eye(3) - 1 / 3
    save_pt2(module, folder.root / "own.pt2")
    try:
        kept = folder.build("own").networks["model"].measured["accuracy"]
    except UserError as error:
        kept = str(error)
    assert any(line.startswith("below 90% neighbour overlap") for line in folder.said)
    assert "layers in fp32" in kept
