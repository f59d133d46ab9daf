"""Making a tensor model notice an index out of range.

OpenVINO, and ONNX Runtime on a GPU, give zeros for such an index or reach outside the tensor.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, inliner, numpy_helper

from servekit.runtime.engines.torch_programs import load_program

_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_BY_LEADING_AXES = ("GatherND", "ScatterND")


def add_index_checks(model: onnx.ModelProto) -> bool:
    """Add a last output that counts the indexes out of range, if any operator takes indexes."""
    if model.functions:
        model.CopyFrom(inliner.inline_local_functions(model))
    graph, nodes = model.graph, _Nodes(itertools.count())
    from_request = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    if not (counts := _check_graph(graph, from_request, nodes)):
        return False
    graph.output.append(_scalar(nodes.add("Sum", *counts)))
    nodes.store_in(graph)
    return True


class _Nodes:
    """One graph's operators, with the checks among them."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.all: list[onnx.NodeProto] = []
        self.numbers = numbers  # shared with the subgraphs, whose names may not repeat these

    def new_name(self) -> str:
        return f"servekit_check_{next(self.numbers)}"

    def add(self, operator: str, *inputs: str, **attributes: object) -> str:
        """Append an operator, and return its output's name."""
        node = helper.make_node(operator, inputs, [self.new_name()])
        node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
        self.all.append(node)
        return str(node.output[0])

    def constant(self, value: object, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def store_in(self, graph: onnx.GraphProto) -> None:
        graph.ClearField("node")
        graph.node.extend(self.all)


def _scalar(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [])


def _check_graph(graph: onnx.GraphProto, from_request: set[str], nodes: _Nodes) -> list[str]:
    """Put a graph's operators and their checks in `nodes`, and return the counts' names.

    `from_request` names the values that a request can change, if only through its inputs' shapes.
    """
    counts, shapes = [], set()
    for node in graph.node:
        has_subgraphs = node.op_type in ("If", "Loop", "Scan")
        if has_subgraphs:
            counts += _check_subgraphs(node, from_request, nodes)
        elif node.op_type in (*_ALONG_AN_AXIS, *_BY_LEADING_AXES):
            data, indexes = node.input[:2]
            # A request can't change the length of a shape.
            if indexes in from_request or (data in from_request and data not in shapes):
                counts.append(_check(node, nodes))
        elif node.op_type == "Shape":
            shapes.update(node.output)
        if has_subgraphs or not from_request.isdisjoint(node.input):
            from_request.update(node.output)
        nodes.all.append(node)
    return counts


def _check_subgraphs(node: onnx.NodeProto, from_request: set[str], nodes: _Nodes) -> list[str]:
    """Give an If, Loop or Scan an output that counts its bad indexes, if it takes any indexes."""
    checked = []
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        inner, known = _Nodes(nodes.numbers), from_request | {each.name for each in graph.input}
        checked.append((graph, inner, _check_graph(graph, known, inner)))
    if not any(counts for *_, counts in checked):
        return []
    total = nodes.new_name()
    for graph, inner, counts in checked:
        if node.op_type == "If":
            graph.output.append(_scalar(inner.add("Sum", inner.constant(0, np.float32), *counts)))
        else:
            # The count is the first carried value. A Loop's follow its trip count and condition.
            first_in, first_out = (2, 1) if node.op_type == "Loop" else (0, 0)
            node.input.insert(first_in, nodes.constant(0, np.float32))
            graph.input.insert(first_in, _scalar(earlier := nodes.new_name()))
            graph.output.insert(first_out, _scalar(inner.add("Sum", earlier, *counts)))
        inner.store_in(graph)
    node.output.insert(len(node.output) if node.op_type == "If" else 0, total)
    return [total]


def _check(node: onnx.NodeProto, nodes: _Nodes) -> str:
    """Add the nodes that count this operator's bad indexes, and return the count's name."""
    attributes = {each.name: each.i for each in node.attribute}
    shape = nodes.add("Shape", node.input[0])
    indexes = nodes.add("Cast", node.input[1], to=TensorProto.INT64)
    if node.op_type in _ALONG_AN_AXIS:
        lengths = nodes.add("Gather", shape, nodes.constant(attributes.get("axis", 0)))
    else:
        start = nodes.constant([attributes.get("batch_dims", 0)])
        depth = nodes.add("Gather", nodes.add("Shape", indexes), nodes.constant([-1]))
        lengths = nodes.add("Slice", shape, start, nodes.add("Add", start, depth))
    too_low = nodes.add("Less", indexes, nodes.add("Neg", lengths))  # -1 is the last
    is_bad = nodes.add("Or", too_low, nodes.add("Not", nodes.add("Less", indexes, lengths)))
    if node.op_type != "Gather":  # which alone stays inside its tensor
        is_good = nodes.add("Cast", nodes.add("Not", is_bad), to=TensorProto.INT64)
        node.input[1] = nodes.add("Mul", indexes, is_good)
    return nodes.add("ReduceSum", nodes.add("Cast", is_bad, to=TensorProto.FLOAT), keepdims=0)


def casts_to_integers(path: Path) -> bool:
    """Whether a torch program turns floats into integers, which may then be indexes."""
    casts = ("aten.to.", "aten._to_copy.", "aten.type_as.")

    def is_float(node: torch.fx.Node) -> bool:
        return bool(node.meta["val"].dtype.is_floating_point)

    return any(
        str(node.target).startswith(casts) and is_float(node.args[0]) and not is_float(node)
        for node in load_program(path).graph.nodes
    )
