"""The decisions of an export that need no archive."""

import onnx
import pytest
import torch
from torch import nn

from servekit.packaging.export.engine_choice import pick
from servekit.packaging.export.scoring.final_activation import find_final_activation
from servekit.packaging.export.variants import OPENVINO_FP32, OPENVINO_INT8, TORCH_FP32
from servekit.runtime.engines.torch_programs import load_script


def test_only_a_clearly_slower_engine_is_dropped():
    notes = []
    assert (
        pick({TORCH_FP32: 9, OPENVINO_FP32: 5, OPENVINO_INT8: 5.2}, notes.append) == OPENVINO_INT8
    )
    assert not notes
    assert pick({TORCH_FP32: 9, OPENVINO_FP32: 5, OPENVINO_INT8: 7}, notes.append) == OPENVINO_FP32
    assert notes == ["openvino int8 is slower than openvino fp32 on this CPU, so falling back"]


@pytest.mark.parametrize(("operator", "ending"), [("Sigmoid", "sigmoid"), ("Tanh", None)])
def test_the_final_activation_of_onnx_and_torchscript(tmp_path, operator, ending):
    graph = f"g (float[N,3] x) => (float[N,3] y) {{ s = {operator}(x)\n y = Flatten(s) }}"
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    assert find_final_activation(onnx.parser.parse_model(header + graph)) == ending

    module = nn.Sequential(nn.Sigmoid(), nn.Linear(3, 3), getattr(nn, operator)(), nn.Flatten())
    for script in (torch.jit.script(module), torch.jit.trace(module, torch.zeros(1, 3))):
        script.save(tmp_path / "fp32.pt")
        assert find_final_activation(load_script(tmp_path / "fp32.pt")) == ending
