"""Quantizes the dense layers of an OCR network to int8.

NNCF gives a layer's input one scale, and these networks' channels differ a hundredfold in range.
Here each channel has its own, which is folded into the weights, and the weights are rounded so as
to keep the layer's output (GPTQ, Frantar et al. 2022).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as opset

from servekit.packaging.export.paddle.graph_parts import weights_of
from servekit.runtime.types import NDArray

# Seven bits, since a CPU with no VNNI overflows on eight.
_MAX_WEIGHT = 63
_HEADROOM = 1.25  # for pages unlike those that calibrate it
_BALANCE = 0.7  # 1 gives each channel all 256 steps, and 0 leaves the weights easiest to round
_FEWEST_CHANNELS = 16
_PLACES_A_CALL = 128
_DAMPING = 0.02


@dataclass
class _Layer:
    node: Any
    weights: NDArray  # (outputs, channels, taps)
    low: Any = np.inf  # of each channel
    high: Any = -np.inf
    count: int = 0
    sums: Any = 0
    products: Any = 0  # of each pair of channels

    @property
    def is_convolution(self) -> bool:
        return bool(self.node.get_type_name() == "Convolution")

    def observe(self, values: NDArray, rng: np.random.Generator) -> None:
        values = values.reshape(*values.shape[:2], -1)
        self.low = np.minimum(self.low, values.min(axis=(0, 2)))
        self.high = np.maximum(self.high, values.max(axis=(0, 2)))
        rows, places = (rng.integers(values.shape[n], size=_PLACES_A_CALL) for n in (0, 2))
        some = values[rows, :, places].astype(np.float64)
        self.count += len(some)
        self.sums = self.sums + some.sum(axis=0)
        self.products = self.products + some.T @ some


def to_int8(fp32: Path, batches: Sequence[NDArray]) -> Any:
    graph = openvino.Core().read_model(fp32)
    layers = [layer for node in graph.get_ordered_ops() if (layer := _layer_of(node))]
    inputs = [opset.result(each.node.input_value(0)) for each in layers]
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    probe = openvino.compile_model(openvino.Model(inputs, graph.get_parameters()), "CPU", settings)
    rng, is_pooled = np.random.default_rng(0), [True] * len(layers)
    for batch in batches:
        for number, values in enumerate(probe([batch], share_outputs=True).to_tuple()):
            layers[number].observe(values, rng)
            is_pooled[number] &= values.shape[2:] == (1, 1)
    for layer, is_cheap in zip(layers, is_pooled, strict=True):
        if not is_cheap:
            _quantize(layer)
    graph.validate_nodes_and_infer_types()
    return graph


def _layer_of(node: Any) -> _Layer | None:
    """A convolution that is wide enough to gain, or the product that scores the characters."""
    kind = node.get_type_name()
    if kind not in ("Convolution", "MatMul"):
        return None
    if (weights := weights_of(node)) is None:
        return None
    if kind == "Convolution":
        is_wide = weights.shape[1] >= _FEWEST_CHANNELS
        return _Layer(node, weights.reshape(*weights.shape[:2], -1)) if is_wide else None
    # OpenVINO gives each channel a scale only on the second axis, as in the recogniser's head.
    takes_rows = len(node.input_value(0).partial_shape) == 2
    is_plain = not (node.get_transpose_a() or node.get_transpose_b())
    return _Layer(node, weights.T[..., None]) if takes_rows and is_plain else None


def _quantize(layer: _Layer) -> None:
    node, weights = layer.node, layer.weights.astype(np.float64)
    is_pointwise = weights.shape[2] == 1
    low, step, first_level = _input_grid(layer)
    # A value x becomes the level (x - zero) / step.
    zero = low - first_level * step
    scaled = weights * step[:, None]
    scale = np.maximum(np.abs(scaled).max(axis=(1, 2)), 1e-20) / _MAX_WEIGHT
    wanted = scaled / scale[:, None, None]
    mean = layer.sums / layer.count
    if is_pointwise:
        covariance = layer.products / layer.count - np.outer(mean, mean)
        levels = _round_keeping_output(wanted[..., 0], covariance / np.outer(step, step))[..., None]
    else:
        levels = wanted.round()
    # The second term takes out the mean error of the rounding.
    bias = weights.sum(axis=2) @ zero + scale * ((wanted - levels).sum(2) @ ((mean - zero) / step))

    def by_channel(values: NDArray) -> Any:
        shape = (1, -1, 1, 1) if layer.is_convolution else (1, -1)
        return opset.constant(values.astype(np.float32).reshape(shape))

    ends = np.float32(first_level), np.float32(first_level + 255)
    limits = by_channel(low), by_channel(low + 255 * step), *map(opset.constant, ends)
    node.input(0).replace_source_output(
        opset.fake_quantize(node.input_value(0), *limits, 256).output(0)
    )
    if layer.is_convolution:
        levels, scale = levels.reshape(tuple(node.input_value(1).shape)), scale.reshape(-1, 1, 1, 1)
    else:
        levels = levels[..., 0].T
    stored = opset.convert(opset.constant(np.ascontiguousarray(levels, np.int8)), "f32")
    node.input(1).replace_source_output(opset.multiply(stored, scale.astype(np.float32)).output(0))
    readers = node.output(0).get_target_inputs()
    corrected = opset.add(node, by_channel(bias))
    for reader in readers:
        reader.replace_source_output(corrected.output(0))


def _input_grid(layer: _Layer) -> tuple[NDArray, NDArray, int]:
    """Each channel's lowest value and its step, and the level that the lowest value gets."""
    low, high = layer.low.astype(np.float64), layer.high.astype(np.float64)
    is_padded, is_signed = layer.weights.shape[2] > 1, bool((low < 0).any())
    if is_padded:  # the padding is level 0, so that must stand for the value 0
        high = np.maximum(high, -low)
        low = -high if is_signed else 0 * high
    spans = np.maximum(high - low, 0.01 * np.median(high - low) + 1e-9)
    sizes = np.sqrt((layer.weights.astype(np.float64) ** 2).mean(axis=(0, 2))) + 1e-9
    effects = spans * sizes
    step = _HEADROOM * spans * (effects.max() / effects).clip(max=100) ** (1 - _BALANCE) / 255
    if is_padded:
        first_level = -128 if is_signed else 0
        return first_level * step, step, first_level
    # Zero lies on a level, since most values are near it.
    spare = 255 * step - (high - low)
    return np.floor((low - spare * np.clip(-low / spans, 0, 0.5)) / step) * step, step, 0


def _round_keeping_output(weights: NDArray, covariance: NDArray) -> NDArray:
    """Round one channel's weights at a time. The channels that are left make up for its error."""
    order = np.argsort(-np.diag(covariance))
    damping = (_DAMPING * np.diag(covariance).mean() + 1e-9) * np.eye(len(order))
    upper = np.linalg.cholesky(np.linalg.inv(covariance[order][:, order] + damping)).T
    rows = weights.T[order]
    errors = np.zeros_like(rows)
    for number in range(len(rows)):
        wanted = rows[number] - upper[:number, number] @ errors[:number]
        rows[number] = wanted.round().clip(-_MAX_WEIGHT, _MAX_WEIGHT)
        errors[number] = (wanted - rows[number]) / upper[number, number]
    return rows[np.argsort(order)].T
