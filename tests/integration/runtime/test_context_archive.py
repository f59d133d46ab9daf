"""An archive whose handler takes an ImageContext."""

import pytest

from servekit.common.errors import UserError
from servekit.runtime import record
from tests.support import ROOT, plain


def test_it_answers_here_and_a_runtime_without_contexts_refuses_it(folder, monkeypatch):
    folder.write("handlers/red.py", (ROOT / "tests/unit/runtime/toy_detector.py").read_text())
    folder.write("red.png", plain("red", (50, 20)))
    folder.define("red", handler="red", example="red.png")
    folder.build("red")
    with folder.load("red") as model:
        (reply,) = model.answer([plain("red", (3200, 1600), "JPEG")])
    assert reply == {"size": [3200, 1600], "scale": 0.25, "box": [0, 0, 3200, 1600]}

    monkeypatch.setattr(record, "FORMAT", 2)  # the last format without contexts
    with pytest.raises(UserError, match=r"archive format \d.*upgrade servekit"):
        folder.load("red")
