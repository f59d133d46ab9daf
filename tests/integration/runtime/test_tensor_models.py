"""Tensor models of each format, built and run in this process."""

import json
from typing import Optional

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper

from servekit.common.errors import UserError
from servekit.runtime.clock import Clock
from servekit.runtime.datatypes import datatype_of
from servekit.runtime.record import describe_specs
from tests.support import Folder

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


def request(**inputs):
    arrays = {name: np.asarray(each) for name, each in inputs.items()}
    arrays = {name: a.astype("f4") if a.dtype == float else a for name, a in arrays.items()}
    described = [
        {"name": name, "datatype": datatype_of(a), "shape": a.shape, "data": a.tolist()}
        for name, a in arrays.items()
    ]
    return json.dumps({"inputs": described}).encode()


def answers(model, *bodies):
    """Each request's outputs or error, and the rows of each call that the network got."""
    networks, calls = model.pipeline.handler.networks, []
    run = (engine := networks["model"]._engine).run
    engine.run = lambda *inputs: calls.append(len(inputs[0])) or run(*inputs)
    try:
        replies = model.pipeline.run(list(map(model.pipeline.read_body, bodies)), Clock())
    finally:
        engine.run = run
    fields = [json.loads(reply.body) for reply in replies]
    return [f.get("error") or {o["name"]: o["data"] for o in f["outputs"]} for f in fields], calls


def built(folder, weights, network=None, **keys):
    folder.define("m", {"weights": weights} | (network or {}), handler="tensor", **keys)
    folder.build("m")
    return folder.load("m")


def export(folder, module, *arguments, shapes=None, **by_name):
    program = torch.export.export(module, arguments, by_name, dynamic_shapes=shapes)
    torch.export.save(program, folder.root / "m.pt2")
    return "m.pt2"


class Lookup(torch.nn.Module):
    def forward(self, tokenIds, times, *, mask):  # noqa: N803
        values = torch.arange(10.0)[tokenIds] * mask * times
        return values.sum(1), values.argmax(1)


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    folder = Folder.create(tmp_path_factory.mktemp("lookup"))
    axes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("words", max=4)}
    shapes = {"tokenIds": axes, "times": None, "mask": axes}
    ids = torch.ones(2, 3, dtype=torch.int64)
    weights = export(folder, Lookup(), ids, 2, mask=torch.ones(2, 3), shapes=shapes)
    with built(folder, weights, {"defaults": {"mask": 1}}) as model:
        yield model


def test_inputs_have_forwards_names_and_like_shapes_run_as_one_batch(lookup):
    signature = lookup.pipeline.signature
    assert (
        describe_specs(signature.inputs) == "tokenIds INT64 [-1, -1], mask FP32 [-1, -1] (optional)"
    )
    assert describe_specs(signature.outputs) == "output_0 FP32 [-1], output_1 INT64 [-1]"
    results, calls = answers(
        lookup,
        request(tokenIds=[[1, 2]]),
        request(tokenIds=[[3, 4, 5]]),
        request(tokenIds=[[6, 7], [9, 8]], mask=[[1.0, 0], [1, 1]]),
    )
    assert [each["output_0"] for each in results] == [[6], [24], [12, 34]]
    assert sorted(calls) == [1, 3]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tokenIds": [[1, 99]]}, "The model refused these inputs: index 99"),
        ({"tokenIds": [[1.0, 2.0]]}, "is FP32 of shape [1, 2]. Send tokenIds INT64 [-1, -1]"),
        ({"tokenIds": [[1] * 5]}, "Make axis 1 from 1 to 4 long"),
        ({"tokenIds": [1, 2]}, "is INT64 of shape [2]"),
        ({"tokenIds": [[1, 2]], "mask": [[1.0]]}, "axis 1 of tokenIds and axis 1 of mask"),
        ({"tokenIds": [[1, 2]], "INPUT__1": [[1.0, 1.0]]}, "can't be mixed"),
        ({"token_ids": [[1, 2]]}, "Did you mean 'tokenIds'?"),
        ({"mask": [[1.0, 1.0]]}, "missing. Add tokenIds"),
    ],
)
def test_a_wrong_request_fails_alone(lookup, inputs, message):
    (good, bad), _ = answers(lookup, request(tokenIds=[[1, 2]]), request(**inputs))
    assert good["output_0"] == [6]
    assert message in bad


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_rows_that_affect_each_other_are_never_joined_and_names_can_be_positional(folder):
    weights = export(folder, Centred(), torch.zeros(2, 1), shapes=({0: torch.export.Dim("rows")},))
    with built(folder, weights, {"positionalNames": True, "engine": "torch"}) as model:
        assert any("one by one, as a row's answer changes" in line for line in folder.said)
        bodies = request(INPUT__0=[[1.0], [3.0]]), request(INPUT__0=[[50.0]]), request(x=[[1.0]])
        (first, second, mixed), calls = answers(model, *bodies)
    assert (first, second, sorted(calls)) == ({"OUTPUT__0": [-1, 1]}, {"OUTPUT__0": [0]}, [1, 2])
    assert "can't be mixed: this model takes INPUT__0" in mixed


def test_a_transformer_is_served_as_exported_where_transformers_is_not_imported(folder):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = {"vocab_size": 20, "dim": 8, "n_heads": 2, "n_layers": 1, "hidden_dim": 8}
    module = DistilBertForSequenceClassification(DistilBertConfig(**sizes)).eval()
    ids, axes = (
        torch.tensor([[1, 5, 7], [1, 9, 2]]),
        dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),
    )
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    export(folder, module, **inputs, shapes=dict.fromkeys(inputs, axes))
    folder.define("m", {"weights": "m.pt2"}, handler="tensor")
    printed = folder.run("archive", "m").stdout
    assert "outputs: logits FP32 [-1, 2]" in printed
    assert "one by one" not in printed
    with folder.load("m") as model:
        (result,), _ = answers(model, request(**inputs))
    assert result["logits"] == pytest.approx(module(**inputs).logits.ravel().tolist(), abs=1e-6)


def test_a_default_needs_a_length_to_follow_and_batching_can_be_declined(folder):
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        masked (float[N, A] x, float[N, B] mask) => (float[N, A] y) { y = Mul(x, mask) }"""
    )
    onnx.save(graph, folder.root / "m.onnx")
    with pytest.raises(UserError, match="how long axis 1 of mask is"):
        built(folder, "m.onnx", {"defaults": {"mask": 1}})
    with built(folder, "m.onnx", {"batching": False}) as model:
        assert answers(model, *[request(x=[[2.0]], mask=[[3.0]])] * 2) == ([{"y": [6]}] * 2, [1, 1])


class Scaled(torch.nn.Module):
    def forward(self, x, bias: Optional[torch.Tensor] = None, scale: float = 2.0):  # noqa: UP045
        return {"y": x * scale if bias is None else x * scale + bias}


def test_a_scripts_arguments_with_defaults_are_optional(folder):
    torch.jit.save(torch.jit.script(Scaled()), folder.root / "m.pt")
    with pytest.raises(UserError, match=r"example.*TorchScript doesn't tell"):
        built(folder, "m.pt")
    folder.write("m.json", b"\xef\xbb\xbf" + request(x=[[1.0, 2.0]], bias=[[0.0, 0.0]]))
    with built(folder, "m.pt", example="m.json") as model:
        x = [[1.0, 2.0]]
        bodies = request(x=x), request(x=x, bias=x), request(x=x, scale=[10.0]), request(x=x)
        results, calls = answers(model, *bodies)
    assert [each["y"] for each in results] == [[2, 4], [3, 6], [10, 20], [2, 4]]
    assert sorted(calls) == [1, 1, 2]


def test_an_onnx_input_with_an_initializer_is_optional_and_a_rebuild_keeps_the_example(folder):
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        shift (int64[N, 2] counts, int64[2] offset) => (int64[N, 2] shifted) {
            shifted = Add(counts, offset)
        }"""
    )
    graph.graph.initializer.append(numpy_helper.from_array(np.array([10, 20]), "offset"))
    onnx.save(graph, folder.root / "m.onnx")
    built(folder, "m.onnx").close()
    with built(folder, "m.onnx", batchSize=4) as model:
        assert any("reusing" in line for line in folder.said)
        pair = [[1, 2]]
        bodies = request(counts=pair), request(counts=pair, offset=[0, 1]), request(counts=pair)
        (*results, wide), calls = answers(model, *bodies, request(counts=[[2**40, 1]]))
    assert [each["shifted"] for each in results] == [[11, 22], [1, 3], [11, 22]]
    assert sorted(calls) == [1, 2]
    assert "beyond 32 bits" in wide


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"defaults": {"y": 1}}, "defaults.*no input 'y'"),
        ({"defaults": {"x": [1, 2, 3]}}, r"defaults.*does not fit x FP32 \[2, 1\]"),
        ({"weights": "state.pt"}, "needs its graph"),
    ],
)
def test_a_wrong_yaml_names_the_key_and_the_fix(folder, network, message):
    torch.save({"w": torch.ones(1)}, folder.root / "state.pt")
    with pytest.raises(UserError, match=message):
        built(folder, export(folder, Centred(), torch.zeros(2, 1)), network)


@pytest.mark.parametrize(
    ("operator", "shape", "expected"),
    [
        ("Gather(table, at)", "[N]", [30, 40]),
        ("GatherElements(table, at)", "[N]", [30, 40]),
        ("GatherND(table, at)", "[N, 1]", [30, 40]),
    ],
)
def test_an_index_out_of_range_is_refused_alone(folder, operator, shape, expected):
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        lookup (int64{shape} at) => (float[N] found) <float[4] table = {{10, 20, 30, 40}}> {{
            found = {operator}
        }}"""
    onnx.save(onnx.parser.parse_model(text), folder.root / "m.onnx")
    rows = [
        np.reshape(n, (2, 1) if "1" in shape else 2) for n in ([2, -1], [0, 4], [-5, 0], [0, 10**9])
    ]
    with built(folder, "m.onnx", batchSize=4) as model:
        (right, *wrong), _ = answers(model, *(request(at=each) for each in rows))
    assert right == {"found": expected}
    assert all("index is out of range" in str(each) for each in wrong)


LOOKUPS = {
    "If": """
        first = Gather(at, zero)
        is_first = Equal(first, zero)
        found = If(is_first) <
            then_branch = plain () => (float[N] cast) { cast = Cast<to = 1>(at) },
            else_branch = lookup () => (float[N] taken) { taken = Gather(table, at) }
        >""",
    "Loop": """
        length = Size(at)
        last, found = Loop(length, yes, zero) <
            body = each (int64 turn, bool goes_on, int64 before)
                    => (bool still, int64 index, float taken) {
                still = Identity(goes_on)
                index = Gather(at, turn)
                taken = Gather(table, index)
            }
        >""",
    "If in a Scan": """
        last, found = Scan(zero, at) <
            num_scan_inputs = 1,
            body = each (int64 before, int64 index) => (int64 after, float taken) {
                after = Identity(index)
                is_first = Equal(index, zero)
                taken = If(is_first) <
                    then_branch = plain () => (float cast) { cast = Cast<to = 1>(index) },
                    else_branch = lookup () => (float item) { item = Gather(table, index) }
                >
            }
        >""",
    "function": "found = own.lookup(table, at)",
}


@pytest.mark.parametrize("place", LOOKUPS)
def test_an_index_is_checked_inside_a_subgraph(folder, place):
    text = f"""<ir_version: 8, opset_import: ["": 17, "own": 1]>
        outer (int64[N] at) => (float[N] found)
        <float[4] table = {{10, 20, 30, 40}}, int64 zero = {{0}}, bool yes = {{1}}>
        {{ {LOOKUPS[place]} }}
        <domain: "own", opset_import: ["": 17]>
        lookup (items, places) => (taken) {{ taken = Gather(items, places) }}"""
    onnx.save(onnx.parser.parse_model(text), folder.root / "m.onnx")
    (folder.root / "example.json").write_bytes(request(at=[1, 2]))
    with built(folder, "m.onnx", example="example.json", batchSize=1) as model:
        (right, *wrong), _ = answers(model, *(request(at=e) for e in ([2, -1], [4, 1], [1, -5])))
    assert right == {"found": [30, 40]}
    assert ["index is out of range" in str(each) for each in wrong] == [True, True]


def test_a_sequence_longer_than_its_table_of_positions_is_refused(folder):
    text = """<ir_version: 8, opset_import: ["": 17]>
        positions (float[1, N] x) => (float[1, N] y)
        <float[3] table = {10, 20, 30}, int64 zero = {0}, int64 one = {1}> {
            shape = Shape(x)
            length = Gather(shape, one)
            places = Range(zero, length, one)
            found = Gather(table, places)
            y = Add(x, found)
        }"""
    onnx.save(onnx.parser.parse_model(text), folder.root / "m.onnx")
    (folder.root / "example.json").write_bytes(request(x=[[1.0]]))
    with built(folder, "m.onnx", example="example.json") as model:
        (right, wrong), _ = answers(model, request(x=[[1.0] * 3]), request(x=[[1.0] * 4]))
    assert right == {"y": [11, 21, 31]}
    assert "index is out of range" in str(wrong)


def test_an_index_that_arrives_as_a_float_is_checked_too(folder):
    class Lookup(torch.nn.Embedding):
        def forward(self, at):
            return super().forward(at.long())

    torch.export.save(torch.export.export(Lookup(4, 2), (torch.ones(1),)), folder.root / "m.pt2")
    with built(folder, "m.pt2") as model:
        (right, wrong), _ = answers(model, request(at=[3.0]), request(at=[4.0]))
    assert len(right["output"]) == 2
    assert "out of range" in str(wrong)
