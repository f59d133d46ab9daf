"""Digests of an fp32 graph's operators, by which a pipeline finds the layers that networks share.

They are taken at the build of each network, since an int8 archive keeps no fp32 graph. Quantizing
keeps the operators' names.
"""

import hashlib
from pathlib import Path
from typing import Any, Literal

import numpy as np
import openvino
from pydantic import BaseModel

from servekit.common.digests import digest

LAYERS_FILE = "layers.json"
_WEIGHTED = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
_WITH_BODIES = ("If", "Loop", "TensorIterator")  # whose attributes don't describe them


class Layers(BaseModel):
    format: Literal[1] = 1
    # By name, for each operator that the image reaches: a digest of it and of all before it.
    digests: dict[str, str] = {}
    # By name, for each layer with weights: a digest of their signs, which batch norm keeps.
    signs: dict[str, str] = {}

    @classmethod
    def of(cls, graph_file: Path) -> "Layers":
        layers, every = cls(), dict[str, str]()
        for operator in openvino.Core().read_model(graph_file).get_ordered_ops():
            name, kind = operator.get_friendly_name(), operator.get_type_name()
            sources = [(e.get_node(), e.get_index()) for e in operator.input_values()]
            inputs = [(every[node.get_friendly_name()], port) for node, port in sources]
            every[name] = digest([kind, _attributes(operator, graph_file), inputs])[:24]
            is_reached = any(node.get_friendly_name() in layers.digests for node, _ in sources)
            if kind == "Parameter" or (is_reached and kind not in ("ShapeOf", "Result")):
                layers.digests[name] = every[name]
            if kind in _WEIGHTED and (weights := _constant(sources[1][0])) is not None:
                layers.signs[name] = hashlib.sha256(np.packbits(weights > 0).data).hexdigest()[:16]
        return layers

    @classmethod
    def read(cls, folder: Path) -> "Layers":
        return cls.model_validate_json((folder / LAYERS_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / LAYERS_FILE).write_text(self.model_dump_json())


def _attributes(operator: Any, graph_file: Path) -> object:
    kind = operator.get_type_name()
    if kind == "Constant":
        values = hashlib.sha256(np.ascontiguousarray(operator.data).data).hexdigest()
        return [str(operator.get_element_type()), list(operator.get_output_shape(0)), values]
    if kind == "Parameter":
        return [str(operator.get_element_type()), str(operator.get_partial_shape())]
    if kind in _WITH_BODIES:
        return [str(graph_file), operator.get_friendly_name()]
    return {name: str(value) for name, value in sorted(operator.get_attributes().items())}


def _constant(node: Any) -> Any:
    while node.get_type_name() in ("Convert", "Transpose", "Reshape"):
        node = node.input_value(0).get_node()
    return node.data if node.get_type_name() == "Constant" else None
