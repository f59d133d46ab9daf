"""bf16 is built only if it keeps its accuracy, and runs as fp32 on a CPU that lacks it."""

import pytest
import torch

from servekit.common.errors import UserError
from servekit.runtime.engines import has_bf16
from tests.integration.packaging.test_int8 import write_photos
from tests.support import colour_network, plain, save_pt2

needs_bf16 = pytest.mark.skipif(not has_bf16(), reason="needs a CPU with bf16")


@needs_bf16
def test_bf16_is_judged_on_the_samples_and_served_where_the_cpu_has_it(folder, monkeypatch):
    folder.define_colours(network={"precision": "bf16"})
    record = folder.build("colours")
    assert "bf16 agrees" in record.networks["model"].measured["accuracy"]
    for precision in ("bf16", "fp32"):
        with folder.load("colours") as model:
            assert str(model.pipeline.handler.networks["model"]) == f"openvino {precision} on cpu"
            assert model.answer([plain("blue")])[0]["predictions"][0]["label"] == "blue"
        monkeypatch.setattr("servekit.runtime.engines.network.has_bf16", lambda: False)


@needs_bf16
def test_bf16_that_loses_accuracy_is_refused(folder):
    write_photos(folder, labelled=True, lead=100)
    folder.define_colours(network={"precision": "bf16", "calibration": "photos"})
    module = colour_network()  # 1000 and 1001 are one number in bf16
    module[0].weight.data = (1000 + torch.eye(3)).reshape(3, 3, 1, 1)
    save_pt2(module, folder.root / "colours.pt2")
    with pytest.raises(UserError, match="bf16 refused, as it is below 99% of fp32"):
        folder.build("colours")


def test_a_cpu_without_bf16_builds_fp32_and_says_so(folder, monkeypatch):
    monkeypatch.setattr("servekit.packaging.export.exporter.has_bf16", lambda: False)
    folder.define_colours(network={"precision": "bf16"})
    assert folder.build("colours").networks["model"].tuned.precision == "fp32"
    assert any("no bf16" in line for line in folder.said)
