"""The end of a recogniser's graph, which gives each step's best score and class."""

import math
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as opset

from servekit.packaging.export.paddle.graph_parts import last_operators, weights_of
from servekit.runtime.types import NDArray

_GROUP = 16
_MANY_CLASSES = 8000
_NEVER = -1e4  # the logit of a class that only fills the last groups


def with_best_class(graph: Any) -> Any:
    scores, head = graph.get_results()[0].input_value(0), _linear_head(graph)
    best = _by_groups(*head) if head else opset.topk(scores, 1, -1, "max", "none").outputs()
    return openvino.Model(best, graph.get_parameters())


def _linear_head(graph: Any) -> tuple[Any, NDArray, NDArray] | None:
    """The steps, weights and bias, if the graph ends in softmax(steps @ weights + bias)."""
    nodes = last_operators(graph, ["MatMul", "Add", "Softmax"])
    if not nodes or nodes[2].get_attributes()["axis"] not in (2, -1):
        return None
    product, weights, bias = nodes[0], weights_of(nodes[0]), weights_of(nodes[1])
    if weights is None or bias is None or product.get_transpose_b() or bias.size < _MANY_CLASSES:
        return None
    steps = product.input_value(0)
    if product.get_transpose_a():
        steps = opset.transpose(steps, np.array([0, 2, 1]))
    return steps, weights, bias.ravel()


def _by_groups(steps: Any, weights: NDArray, bias: NDArray) -> list[Any]:
    """Take the best of each group of classes, and run the softmax over those alone.

    The best class is exact, and its score is too high by what the groups' other classes score. That
    is little, since a group's classes lie far apart in the dictionary, where O and 0 don't.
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
