"""`servekit import`, on archives that torch-model-archiver builds for the stock handlers."""

import json

import pytest
import torch
import yaml

from servekit.common.samples import sample
from tests.detectors import save_onnx
from tests.in_process import QuickFolder
from tests.support import COLOURS, colour_network, plain

MODEL_FILE = """
from torch import nn

class Colours(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 6, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
DETECTOR_FILE = """
from torch import nn
from torchvision.models.detection.faster_rcnn import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

class Small(FasterRCNN):
    def __init__(self):
        backbone = nn.Conv2d(3, 4, 8, 8)
        backbone.out_channels = 4
        one = AnchorGenerator(((32,),), ((1.0,),))
        super().__init__(backbone, 3, 64, 128, rpn_anchor_generator=one, box_detections_per_img=4)
        self.roi_heads.box_predictor.cls_score.bias.data[1] = 3
"""


@pytest.fixture
def project(tmp_path):
    return QuickFolder.create(tmp_path / "project")


def archive(folder, *arguments):
    (temp := folder.root / "temp").mkdir(exist_ok=True)
    command = ["torch-model-archiver", "--model-name", "old", "--version", "1.0", *arguments]
    folder.shell(command, TMPDIR=str(temp))


def eager(folder, source, name):
    torch.manual_seed(0)
    exec(source, names := {})
    folder.write("model.py", source)
    torch.save((module := names[name]()).state_dict(), folder.root / "weights.pth")
    return module.eval(), ("--model-file", "model.py", "--serialized-file", "weights.pth")


@pytest.mark.parametrize("kind", ["eager", "script", "onnx"])
def test_a_classifier_keeps_its_answers_reply_form_and_settings(project, kind):
    module, files = eager(project, MODEL_FILE, "Colours")
    if kind == "script":
        torch.jit.trace(module, torch.zeros(1, 3, 9, 9)).save(project.root / "net.pt")
    elif kind == "onnx":
        save_onnx(module, project.root / "net.onnx", size=224)
    files = files if kind == "eager" else ("--serialized-file", next(project.root.glob("net.*")))
    project.write("index_to_name.json", json.dumps({n: ["id", f"c{n}"] for n in range(6)}))
    project.write(
        "own.yaml", "batchSize: 4\nminWorkers: 1\nmaxWorkers: 1\npt2: {compile: {enable: false}}"
    )
    extras = ("--extra-files", "index_to_name.json", "-c", "own.yaml") if kind == "eager" else ()
    archive(project, "--handler", "image_classifier", *files, *extras)
    done = project.call("import", "old.mar", "--name", "new")
    assert "Agreement: 100.0%. The best scores differ by at most 0.00" in done.stdout
    with project.load("new") as model:
        (reply,) = model.answer([sample("cat.jpg")])
    assert len(reply) == 5
    assert set(reply) < {f"c{n}" if extras else str(n) for n in range(6)}
    if extras:
        keys = yaml.safe_load((project.root / "models/new.yaml").read_text())
        assert (keys["batchSize"], keys["maxBatchDelay"], keys["workers"]) == (4, 100, 1)
        assert "left out: pt2" in done.stderr
        assert (
            "nothing was written"
            in project.call("import", "old.mar", "--name", "new", expect=1).stderr
        )


def test_a_detector_keeps_its_answers_and_reply_form(project):
    _, files = eager(project, DETECTOR_FILE, "Small")
    project.write("index_to_name.json", json.dumps({"object_type_names": COLOURS}))
    archive(project, "--handler", "object_detector", *files, "--extra-files", "index_to_name.json")
    project.write("photos/a.png", plain("teal", (100, 80)))
    assert "Agreement: 100.0%" in project.call("import", "old.mar", "--images", "photos").stdout
    with project.load("old") as model:
        (reply,) = model.answer([plain("teal", (100, 80))])
    assert [list(each) for each in reply] == [["green", "score"]] * 4


def test_a_custom_handler_leaves_a_draft_and_a_broken_network_leaves_nothing(project):
    torch.save(colour_network().state_dict(), project.root / "weights.pth")
    project.write("model.py", "import a_library_that_is_missing")
    files = ("--model-file", "model.py", "--serialized-file", "weights.pth")
    archive(project, "--handler", "image_classifier", *files)
    assert "a_library_that_is_missing" in project.call("import", "old.mar", expect=1).stderr
    project.write("mine.py", "def handle(batch, context): ...")
    archive(project, "--handler", "mine.py", "--force", *files)
    assert "Left to do" in project.call("import", "old.mar", expect=1).stdout
    assert (project.root / "weights/old/mine.py").exists()
    assert "weights/old/weights.pth" in (project.root / "weights/old/old.yaml").read_text()
    assert not project.project.model_files()


def test_the_old_handlers_own_error_is_shown(project):
    source = (
        MODEL_FILE
        + """
    def forward(self, images):
        import os
        assert "TS_DECODE_INPUT_REQUEST" not in os.environ, "the old network's complaint"
        return super().forward(images)
"""
    )
    archive(project, "--handler", "image_classifier", *eager(project, source, "Colours")[1])
    assert "the old network's complaint" in project.call("import", "old.mar", expect=1).stderr
