"""Which layers a pipeline's networks share, against each network run alone in torch."""

import copy
import io
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from servekit.common.samples import calibration_crops
from servekit.runtime.engines.openvino_engine import OpenVinoEngine
from tests.in_process import QuickFolder
from tests.support import COLOURS, UNIT_PREPROCESS, encoded, plain, save_pt2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(x)))


def backbone(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3, 2), Block(), Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers).eval()


def with_head(body, seed):
    torch.manual_seed(seed)
    head = nn.Linear(8, 3)
    head.weight.data *= 8
    return nn.Sequential(copy.deepcopy(body), head).eval()


def define(folder, name, module, handler="classifier", **keys):
    save_pt2(module, folder.root / f"{name}.pt2")
    labels = {"labels": str(folder.write("labels.txt", "\n".join(COLOURS)))}
    network = {"weights": f"{name}.pt2", "preprocess": UNIT_PREPROCESS} | keys
    folder.define(name, network | (labels if handler == "classifier" else {}), handler=handler)


def noise(seed):
    rng = np.random.default_rng(seed)
    return encoded(
        Image.fromarray(rng.integers(0, rng.integers(30, 255, 3), (32, 32, 3), np.uint8))
    )


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder, body = QuickFolder.create(tmp_path_factory.mktemp("sharing")), backbone(0)
    partly, drifted = copy.deepcopy(body), copy.deepcopy(body)
    partly[3] = backbone(1)[3]
    for block in drifted[1:4]:
        block.norm.running_var *= 1.3
    modules = {"a": with_head(body, 1), "b": with_head(body, 2), "vector": body}
    modules |= {"partly": with_head(partly, 3), "drifted": with_head(drifted, 4)}
    modules |= {"stranger": with_head(backbone(5), 5)}
    for name, module in modules.items():
        define(folder, name, module, "embedder" if name == "vector" else "classifier")
    steps = {name: {"model": name} for name in modules}
    steps["b"]["when"] = {"step": "a", "label": "red", "min_score": 0.3}
    folder.define("all", handler="pipeline", steps=steps, batchSize=8)
    folder.build("all")
    folder.modules, folder.report = modules, "\n".join(folder.said)
    return folder


def test_the_build_says_what_is_shared_and_why_a_near_match_is_not(family):
    assert (
        "2 of 5 layers run once for a.model, b.model, partly.model, vector.model\n" in family.report
    )
    assert "1 of 5 layers run once for a.model, b.model, vector.model\n" in family.report
    assert "a.model and drifted.model could share 4 layers, but the scales differ" in family.report
    assert "ms an image in place of" in family.report
    assert "stranger.model" not in family.report


def test_every_score_is_torchs_own_and_each_segment_runs_once_a_batch(family, monkeypatch):
    files, calls, run = [noise(seed) for seed in (*range(7), 0)], [], OpenVinoEngine.run
    with family.load("all") as model:
        monkeypatch.setattr(OpenVinoEngine, "run", lambda e, *x: calls.append(e) or run(e, *x))
        replies = model.answer(files)
    assert len(calls) == len(set(calls))
    for file, reply in zip(files, replies, strict=True):
        pixels = torch.tensor(np.array(Image.open(io.BytesIO(file)))).permute(2, 0, 1)[None] / 255
        for name, result in reply["steps"].items():
            output = family.modules[name](pixels)[0].detach()
            if name == "vector":
                assert result["embedding"] == pytest.approx(
                    (output / output.norm()).tolist(), abs=1e-4
                )
            elif result:
                scores = {each["index"]: each["score"] for each in result["predictions"]}
                assert scores == pytest.approx(
                    dict(enumerate(output.softmax(0).tolist())), abs=1e-4
                )
        is_red = family.modules["a"](pixels)[0].softmax(0)[0] >= 0.3
        assert (reply["steps"]["b"] is not None) == is_red


def test_only_a_changed_member_is_exported_again(family):
    first = family.build("all")
    assert family.said[-1] == "up to date"
    define(family, "stranger", with_head(backbone(6), 6))
    assert family.build("all").version != first.version
    assert [line for line in family.said if "exporting" in line] == [
        "stranger: exporting stranger.pt2"
    ]
    assert [path.name for path in family.project.archive_paths()] == ["all.mar"]


def test_in_int8_each_member_passes_its_own_gate_on_the_first_ones_layers(folder):
    rng = random.Random(0)
    for number, crop in enumerate(calibration_crops(6)):
        folder.write(f"bright/{number}.jpg", crop)
        folder.write(f"bright2/{number}.png", plain(tuple(rng.randrange(256) for _ in range(3))))
    for name, images in {"first": "bright", "second": "bright2"}.items():
        (module := with_head(backbone(0), len(name)))[1].bias.data[0] += 6
        define(folder, name, module, precision="int8", calibration=images)
    folder.define("both", handler="pipeline", steps={n: {"model": n} for n in ("first", "second")})
    record = folder.build("both")
    assert {str(each.tuned) for each in record.networks.values()} == {"openvino int8"}
    at = folder.said.index("second.model, on the shared layers:")
    assert "held-out images" in folder.said[at + 1]
    assert "4 of 5 layers run once" in json.dumps(folder.said)
