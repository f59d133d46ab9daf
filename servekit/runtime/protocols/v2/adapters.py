"""Maps a v2 request's tensors to a handler's input, and the handler's results back to tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from servekit.runtime.datatypes import BYTES, DTYPES, describe_tensor
from servekit.runtime.errors import BadRequest, attempt
from servekit.runtime.handlers.base import Handler
from servekit.runtime.handlers.options import in_order
from servekit.runtime.handlers.tensor import network_signature
from servekit.runtime.messages import suggest
from servekit.runtime.protocols.base64_files import from_base64
from servekit.runtime.protocols.plain import check_count
from servekit.runtime.protocols.replies import to_json
from servekit.runtime.protocols.v2.options import option_spec, option_value
from servekit.runtime.protocols.v2.reading import Inference
from servekit.runtime.protocols.v2.writing import V2Encoder
from servekit.runtime.record import Record, Signature, TensorSpec
from servekit.runtime.request import Request
from servekit.runtime.types import Json, NDArray, Tensors

MethodT = TypeVar("MethodT", bound=Callable[..., Any])

_IMAGE = TensorSpec(name="image", datatype=BYTES, shape=[-1])
_RESULT = TensorSpec(name="result", datatype=BYTES, shape=[-1])


def output(
    name: str, datatype: str, shape: Sequence[int] = (), padding: object = None
) -> Callable[[MethodT], MethodT]:
    """Offer a v2 output. The method takes one image's reply, and returns its row of that shape.
    With `padding`, a row that is shorter than another image's is filled up with that value."""
    if datatype not in DTYPES:
        raise ValueError(f"There is no datatype {datatype!r}. {suggest(datatype, DTYPES)}")
    if name == _RESULT.name:
        raise ValueError(f"The output {name!r} is the reply itself. Choose another name.")

    def mark(method: MethodT) -> MethodT:
        vars(method)["_output"] = TensorSpec(name=name, datatype=datatype, shape=[-1, *shape])
        vars(method)["_padding"] = padding
        return method

    return mark


class TensorAdapter:
    """A tensor handler's v2 inputs and outputs are those of its network."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.signature = network_signature(record)

    def to_request(self, inference: Inference, outer_options: Json) -> Request:
        """A tensor handler takes its options from the YAML alone, and none from a request."""
        return Request([inference.inputs], {}, V2Encoder(self._record, inference, self._to_tensors))

    def _to_tensors(self, inference: Inference, results: Sequence[Tensors]) -> Tensors:
        return {name: np.asarray(results[0][name]) for name in inference.outputs}


class FileAdapter:
    """An image or document handler's v2 inputs are `image` and its options. The outputs are
    `result`, which holds the JSON replies, and the methods that are marked with `output`."""

    def __init__(self, handler: Handler, record: Record) -> None:
        self._record = record
        self._options = [
            option_spec(name, handler.Options.model_fields[name], name in record.options)
            for name in in_order(handler.Options)
            if name != _IMAGE.name
        ]
        self._outputs: dict[str, tuple[TensorSpec, Callable[[Any], Any], object]] = {
            member._output.name: (member._output, getattr(handler, attribute), member._padding)
            for base in reversed(type(handler).__mro__)
            for attribute, member in vars(base).items()
            if isinstance(getattr(member, "_output", None), TensorSpec)
        }
        self._outputs |= handler._further_outputs()
        self._options_for = handler._options_for
        extras = [spec for spec, *_ in self._outputs.values()]
        self.signature = Signature(inputs=[_IMAGE, *self._options], outputs=[_RESULT, *extras])

    def to_request(self, inference: Inference, outer_options: Json) -> Request:
        """`outer_options` come from the query and the headers, and the inputs override them."""
        images = inference.inputs[_IMAGE.name]
        # Clients of a Triton model that batches send the shape [n, 1].
        if images.dtype.kind != "O" or not images.size or images.shape[1:] not in ((), (1,)):
            raise BadRequest(
                f"Input image is {describe_tensor(images)}. Send BYTES of shape [n], with a whole "
                "file in each element."
            )
        check_count(images.size, self._record.limits)
        files = [attempt(from_base64, f) if isinstance(f, str) else f for f in images.flat]
        options = self._options_for(list(inference.outputs)) | outer_options
        options |= {
            spec.name: option_value(spec, inference.inputs[spec.name])
            for spec in self._options
            if spec.name in inference.inputs
        }
        return Request(files, options, V2Encoder(self._record, inference, self._to_tensors))

    def _to_tensors(self, inference: Inference, results: Sequence[Any]) -> Tensors:
        outputs = {}
        for name in inference.outputs:
            if name == _RESULT.name:
                shape = inference.inputs[_IMAGE.name].shape
                outputs[name] = np.array(list(map(to_json, results)), object).reshape(shape)
            else:
                spec, method, padding = self._outputs[name]
                outputs[name] = _stack(spec, list(map(method, results)), padding)
        return outputs


def _stack(spec: TensorSpec, rows: list[Any], padding: object) -> NDArray:
    arrays = [np.array(row, DTYPES[spec.datatype]) for row in rows]
    if padding is not None:
        longest = max(map(len, arrays))
        fills = (np.full((longest - len(a), *a.shape[1:]), padding, a.dtype) for a in arrays)
        arrays = [np.concatenate(pair) for pair in zip(arrays, fills, strict=True)]
    if len({array.shape for array in arrays}) > 1:
        raise BadRequest(
            f"Output {spec.name} has another shape for each of these images. Ask for `result` "
            "alone, or send one image a request."
        )
    return np.stack(arrays)
