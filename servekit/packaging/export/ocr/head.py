"""The end of a recogniser's graph, which gives each step's best score and class."""

import math
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as opset

from servekit.runtime.types import NDArray

_GROUP = 16
_MANY_CLASSES = 8000
_NEVER = -1e4  # the logit of a class that only fills the last groups


def with_best_class(graph: Any) -> Any:
    scores = graph.get_results()[0].input_value(0)
    head = _linear_head(scores.get_node())
    best = _by_groups(*head) if head else opset.topk(scores, 1, -1, "max", "none").outputs()
    return openvino.Model(best, graph.get_parameters())


def constant_of(value: Any) -> NDArray | None:
    node = _producer(value)
    return node.get_data().astype(np.float32) if node.get_type_name() == "Constant" else None


def _producer(value: Any) -> Any:
    node = value.get_node()
    return _producer(node.input_value(0)) if node.get_type_name() == "Identity" else node


def _linear_head(last: Any) -> tuple[Any, NDArray, NDArray] | None:
    """The steps, weights and bias, if the graph ends in softmax(steps @ weights + bias)."""
    nodes = [_producer(last.output(0))]
    for kind in ("Softmax", "Add"):
        if nodes[-1].get_type_name() != kind:
            return None
        nodes.append(_producer(nodes[-1].input_value(0)))
    softmax, add, product = nodes
    if product.get_type_name() != "MatMul" or softmax.get_attributes()["axis"] not in (2, -1):
        return None
    weights, bias = constant_of(product.input_value(1)), constant_of(add.input_value(1))
    if weights is None or bias is None or product.get_transpose_b() or bias.size < _MANY_CLASSES:
        return None
    steps = product.input_value(0)
    if product.get_transpose_a():
        steps = opset.transpose(steps, np.array([0, 2, 1]))
    return steps, weights, bias.ravel()


def _by_groups(steps: Any, weights: NDArray, bias: NDArray) -> list[Any]:
    """Take the best of each group of classes, and run the softmax over those alone.

    The best class is exact. Its score leaves out the others' groups' runners-up, and its own. A
    group's classes lie far apart in the dictionary, so look-alikes such as O and 0 never share one.
    """
    groups = math.ceil(bias.size / _GROUP)
    spare = groups * _GROUP - bias.size
    rows = opset.reshape(steps, [-1, len(weights)], False)
    logits = opset.matmul(rows, np.pad(weights, ((0, 0), (0, spare))), False, False)
    logits = opset.add(logits, np.pad(bias, (0, spare), constant_values=_NEVER)[None])
    table = opset.reshape(logits, [-1, _GROUP, groups], False)
    chances = opset.softmax(opset.reduce_max(table, 1), 1)
    score, group = opset.topk(chances, 1, 1, "max", "none").outputs()
    members = opset.add(group, groups * np.arange(_GROUP, dtype=np.int32)[None])
    place = opset.topk(opset.gather(logits, members, 1, 1), 1, 1, "max", "none").output(1)
    sides = opset.gather(opset.shape_of(steps), np.array([0, 1]), 0)
    shape = opset.concat([sides, opset.constant(np.array([1]))], 0)
    best = score, opset.gather(members, place, 1, 1)
    return [opset.reshape(each, shape, False).output(0) for each in best]
