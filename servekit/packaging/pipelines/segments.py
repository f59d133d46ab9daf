"""Cutting networks that begin alike into segments, one for each set of networks that shares it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import openvino
from openvino import opset13 as opset

from servekit.packaging.export.layers import Layers
from servekit.packaging.export.openvino_graphs import save_graph
from servekit.runtime.record import PIXELS, Segment, SharedLayers, Variant

# A cut stops the engine from fusing layers, and costs a call, so a very short part is repeated.
_LEAST_SHARE_OF_LAYERS = 0.1

Users = tuple[str, ...]  # the networks that have an operator, in the pipeline's order


def common_parts(layers: Mapping[str, Layers]) -> tuple[dict[str, Users], Counter[Users]]:
    """The users of each operator that is worth sharing, by digest, and each part's layer count."""
    users: defaultdict[str, Users] = defaultdict(tuple)
    for network, own in layers.items():
        for key in set(own.digests.values()):
            users[key] += (network,)
    weighted = {own.digests[n] for own in layers.values() for n in own.signs if n in own.digests}
    counts = Counter(users[key] for key in weighted if len(users[key]) > 1)
    for part, count in list(counts.items()):
        if count < _LEAST_SHARE_OF_LAYERS * min(len(layers[each].signs) for each in part):
            del counts[part]
    return {key: part for key, part in users.items() if part in counts}, counts


def write_segments(
    networks: Path, layers: Mapping[str, Layers], variant: Variant, folder: Path
) -> SharedLayers:
    """Write each segment's graph in `folder`. A shared one comes from the first of its users."""
    users, counts = common_parts(layers)
    shared = SharedLayers(variant=variant, segments={}, ends={})
    wanted: defaultdict[Users, dict[str, None]] = defaultdict(dict)  # tensors, by their part
    folder.mkdir()
    # A part comes after all that take its tensors, since those have fewer users.
    for part in [*((name,) for name in layers), *sorted(counts, key=len)]:
        graph = openvino.Core().read_model(networks / part[0] / variant.file)
        digests, outputs = layers[part[0]].digests, list(wanted[part])
        if len(part) == 1:
            ends = [each.input_value(0) for each in graph.get_results()]
        else:
            nodes = {digests.get(each.get_friendly_name()): each for each in graph.get_ops()}
            ends = [nodes[key].output(int(port)) for key, port in (e.split(":") for e in outputs)]
        others = {n: key for n, key in digests.items() if users.get(key, part) != part}
        segment, inputs = _cut(ends, others)
        for tensor in (each for each in inputs if each != PIXELS):
            wanted[users[tensor.partition(":")[0]]][tensor] = None
        save_graph(segment, folder / f"{(name := f'segment-{len(shared.segments)}')}.xml")
        shared.segments[name] = Segment(inputs=inputs, outputs=outputs)
        shared.ends |= {part[0]: name} if len(part) == 1 else {}
    return shared


def _cut(ends: Sequence[Any], others: Mapping[str, str]) -> tuple[Any, list[str]]:
    """The graph from `ends` back to the pixels, or to the operators in `others`, and its inputs."""
    results = [opset.result(each) for each in ends]
    parameters: dict[str, Any] = {}
    left, visited = list(results), set[str]()
    while left:
        for port in left.pop().inputs():
            source = port.get_source_output()
            node = source.get_node()
            if node.get_type_name() == "Parameter":
                parameters[PIXELS] = node
            elif key := others.get(node.get_friendly_name()):
                if (tensor := f"{key}:{source.get_index()}") not in parameters:
                    shape, kind = source.get_partial_shape(), source.get_element_type()
                    parameters[tensor] = opset.parameter(shape, kind)
                port.replace_source_output(parameters[tensor].output(0))
            elif node.get_name() not in visited:
                visited.add(node.get_name())
                left.append(node)
    return openvino.Model(results, list(parameters.values())), list(parameters)
