"""Finding operators and their weights in an OpenVINO graph, without their names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from servekit.runtime.types import NDArray


def last_operators(graph: Any, kinds: Sequence[str]) -> list[Any] | None:
    """The operators that end the graph, in order, if they are of these kinds."""
    nodes = [graph.get_results()[0]]
    for kind in reversed(kinds):
        nodes.insert(0, _producer(nodes[0].input_value(0)))
        if nodes[0].get_type_name() != kind:
            return None
    return nodes[:-1]


def weights_of(node: Any) -> NDArray | None:
    """An operator's second input, if that is a constant."""
    source = _producer(node.input_value(1))
    return source.get_data().astype(np.float32) if source.get_type_name() == "Constant" else None


def _producer(value: Any) -> Any:
    node = value.get_node()
    return _producer(node.input_value(0)) if node.get_type_name() == "Identity" else node
