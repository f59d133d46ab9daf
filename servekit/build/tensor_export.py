"""The network of a TensorHandler: its graph, signature, defaults and example request."""

import json
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from servekit.build import signatures
from servekit.build.export import (
    OPENVINO_FP32,
    TORCH_FP32,
    first_line,
    read_onnx,
    save_for_gpu,
)
from servekit.build.model_file import NetworkEntry
from servekit.build.openvino_graphs import save_graph
from servekit.build.signatures import Found
from servekit.build.sources import Source
from servekit.errors import UserError
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.engines.checking import distance
from servekit.runtime.engines.torch_programs import SCRIPT_SUFFIX
from servekit.runtime.errors import RequestError
from servekit.runtime.protocol.reading import FORM, read_inference
from servekit.runtime.protocol.tensors import DTYPES, datatype_of
from servekit.runtime.record import DEFAULTS_FILE, ONNX_FILE, NetworkRecord, Signature, TensorSpec
from servekit.runtime.replies import to_json
from servekit.runtime.tensor_inputs import complete
from servekit.runtime.types import NDArray
from servekit.runtime.wording import suggest

Tensors = dict[str, NDArray]

_TRIED_LENGTHS = (8, 64, 224)  # of an unknown axis; a convolution may need it long
_SAME_ANSWER = 1e-3
_MAX_JSON_OUTPUTS = 200_000  # values; more may pass TorchServe's limit on a reply


def export_tensor_network(
    entry: NetworkEntry, source: Source, folder: Path, example_file: Path
) -> NetworkRecord:
    """Where the YAML names no example, `example_file` is replaced by one that fits."""
    for key in ("preprocess", "labels", "architecture"):
        if getattr(entry.spec, key):
            raise entry.error(key, "a tensor model has no use for it. Remove this key.")
    if entry.spec.precision == "int8":
        raise entry.error("precision", "int8 is for classifiers. Remove this key.")
    folder.mkdir(parents=True)
    variant = OPENVINO_FP32 if source.kind == "onnx" else TORCH_FP32
    record = NetworkRecord(
        weights=entry.spec.weights,
        revision=source.revision,
        sha256=source.sha256,
        reference=variant,
        tuned=variant,
    )
    own_example = example_file.read_bytes() if entry.model.spec.example else None
    try:
        found = _store(entry, source, folder, record, own_example)
    except UserError:
        raise
    except Exception as error:  # each library raises its own
        reason = error if type(error) is ValueError else first_line(error)
        raise entry.error("weights", f"{source.path.name} can't be served: {reason}.") from None

    found.defaults |= _yaml_defaults(entry, found.inputs, record.scripted)
    for spec in found.inputs:
        spec.optional |= spec.name in found.defaults
    signature = record.signature = _named(found, entry.spec.positional_names)
    places = {spec.own_name: str(place) for place, spec in enumerate(signature.inputs)}
    np.savez(folder / DEFAULTS_FILE, **{places[n]: each for n, each in found.defaults.items()})  # type: ignore[arg-type]

    defaults = _renamed(found.defaults, signature)
    engine = open_engine(folder, record, variant, threads=1)
    example = _working_example(entry, engine, signature, defaults, own_example, found)
    _mark_batched(engine, signature.inputs, complete(example, signature.inputs, defaults))
    if own_example is None:
        batched = [spec.name for spec in signature.inputs if spec.batched]
        example = {name: each[:1] if name in batched else each for name, each in example.items()}
        outputs = _run(engine, signature.inputs, complete(example, signature.inputs, defaults))
        example_file.write_bytes(_as_request(example, outputs))
    return record


def _store(
    entry: NetworkEntry, source: Source, folder: Path, record: NetworkRecord, example: bytes | None
) -> Found:
    if source.kind == "onnx":
        found = signatures.of_onnx(model := onnx.load(source.path))
        save_for_gpu(model, record, folder)
        save_graph(read_onnx(entry, folder / ONNX_FILE), folder / OPENVINO_FP32.file)
        return found
    if source.kind == "pt2":
        return signatures.of_program(shutil.copyfile(source.path, folder / TORCH_FP32.file))
    if not _is_script(source.path):
        raise entry.error(
            "weights",
            "a tensor model needs its graph, and these are weights alone. Save it with "
            "torch.export.save or torch.jit.save, or as ONNX.",
        )
    if example is None:
        raise entry.model.error(
            ("example",), f"TorchScript doesn't tell its inputs' types. Name a file with {FORM}."
        )
    record.scripted = True
    copy = shutil.copyfile(source.path, (folder / TORCH_FP32.file).with_suffix(SCRIPT_SUFFIX))
    return signatures.of_script(copy, _read_example(entry, example, None))


def _is_script(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as saved:
        return any(name.endswith("/constants.pkl") for name in saved.namelist())


def _yaml_defaults(entry: NetworkEntry, specs: Sequence[TensorSpec], scripted: bool) -> Tensors:
    by_name, defaults = {spec.name: spec for spec in specs}, {}
    if scripted and entry.spec.defaults:
        raise entry.error("defaults", "TorchScript keeps its own. Set them in forward().")
    for name, value in entry.spec.defaults.items():
        if name not in by_name:
            raise entry.error("defaults", f"there is no input {name!r}. {suggest(name, by_name)}")
        spec = by_name[name]
        try:
            defaults[name] = array = np.array(value, DTYPES[spec.datatype])
            sides = zip(reversed(array.shape), reversed(spec.shape), strict=False)
            fits = array.ndim <= len(spec.shape) and all(b == -1 or a in (1, b) for a, b in sides)
            fits = fits and array.size > 0 and np.allclose(array, np.array(value, float), rtol=0.01)
        except (ValueError, TypeError, OverflowError):
            fits = False
        if not fits:
            raise entry.error(
                "defaults", f"{value!r} does not fit {spec}. Give a number or a list."
            )
    return defaults


def _named(found: Found, is_positional: bool) -> Signature:
    for prefix, specs in {"INPUT": found.inputs, "OUTPUT": found.outputs}.items():
        for place, spec in enumerate(specs):
            spec.own_name = spec.name
            spec.name = f"{prefix}__{place}" if is_positional else spec.name
    return Signature(inputs=found.inputs, outputs=found.outputs)


def _renamed(by_own_name: Mapping[str, NDArray], signature: Signature) -> Tensors:
    return {s.name: by_own_name[s.own_name] for s in signature.inputs if s.own_name in by_own_name}


def _read_example(entry: NetworkEntry, example: bytes, signature: Signature | None) -> Tensors:
    """With no signature, it takes whatever names the example has."""
    try:
        if signature is None:
            fields = json.loads(example)
            inputs, outputs = (
                [TensorSpec(name=each["name"], datatype="", shape=[]) for each in items]
                for items in (fields["inputs"], fields.get("outputs", []))
            )
            signature = Signature(inputs=inputs, outputs=outputs)
        return read_inference(example, None, signature).inputs
    except RequestError as error:
        raise entry.model.error(("example",), str(error)) from None
    except (ValueError, LookupError, TypeError):
        raise entry.model.error(("example",), f"it is not a request. Write {FORM}.") from None


def _working_example(
    entry: NetworkEntry,
    engine: Engine,
    signature: Signature,
    defaults: Tensors,
    own: bytes | None,
    found: Found,
) -> Tensors:
    if own is not None:
        candidates = iter([_read_example(entry, own, signature)])
    elif found.example:
        candidates = iter([_renamed(found.example, signature)])
    else:
        candidates = _made_up(signature.inputs)
    for example in candidates:
        try:
            _run(engine, signature.inputs, complete(example, signature.inputs, defaults))
            return example
        except Exception as error:  # each library refuses a shape in its own way
            reason = str(error).strip().splitlines()[-1].rstrip(".")
    fix = "Correct it" if own is not None else f"Name a file with {FORM}"
    raise entry.model.error(("example",), f"the model refused the example: {reason}. {fix}.")


def _made_up(specs: Sequence[TensorSpec]) -> Iterator[Tensors]:
    rng = np.random.default_rng(0)
    first_axes = {spec.axes.get(0) for spec in specs} - {None}
    for length in _TRIED_LENGTHS:
        example = {}
        for spec in (each for each in specs if not each.optional):
            shape = [
                side if side > 0 else 1 if n == 0 or spec.axes.get(n) in first_axes else length
                for n, side in enumerate(spec.shape)
            ]
            is_float = spec.datatype.startswith("FP")
            values = rng.integers(1, 9, shape) / 8 if is_float else np.ones(shape)
            example[spec.name] = np.asarray(values, DTYPES[spec.datatype])
        yield example


def _run(engine: Engine, specs: Sequence[TensorSpec], inputs: Tensors) -> list[NDArray]:
    return engine.run(*(inputs.get(spec.name, np.empty(0)) for spec in specs))


def _mark_batched(engine: Engine, specs: Sequence[TensorSpec], inputs: Tensors) -> None:
    """Requests are joined only if two different ones get the answers together that they get
    apart. Otherwise one client's numbers would reach another."""
    variable = [spec for spec in specs if spec.shape[:1] == [-1] and spec.name in inputs]
    rows = len(inputs[variable[0].name]) if variable else 0
    batched = [spec for spec in variable if len(inputs[spec.name]) == rows]
    # The first way keeps a mask valid, and the second changes a model that takes nothing else.
    for changing in (batched[:1], batched):
        other = inputs | {spec.name: _changed(inputs[spec.name]) for spec in changing}
        joined = {s.name: np.concatenate([inputs[s.name], other[s.name]]) for s in batched}
        try:
            apart = zip(_run(engine, specs, inputs), _run(engine, specs, other), strict=True)
            pairs = zip(
                _run(engine, specs, inputs | joined), map(np.concatenate, apart), strict=True
            )
            if any(len(a) != 2 * rows or distance(a, b) > _SAME_ANSWER for a, b in pairs):
                return
        except Exception:  # each library refuses a shape in its own way
            return
    for spec in batched:
        spec.batched = True


def _changed(array: NDArray) -> NDArray:
    """Other values that are likely to be valid too. The first column keeps a mask from emptying."""
    if array.dtype.kind == "f":
        noise = np.random.default_rng(1).uniform(0.5, 1.5, array.shape)
        return (array * noise + noise).astype(array.dtype)
    changed: NDArray = (array == 0).astype(array.dtype)
    if array.ndim > 1 and array.shape[-1] > 1:
        changed[..., 0] = array[..., 0]
    return changed


def _as_request(example: Tensors, outputs: list[NDArray]) -> bytes:
    inputs = [
        {"name": name, "datatype": datatype_of(each), "shape": each.shape, "data": each.ravel()}
        for name, each in example.items()
    ]
    is_small = sum(each.size for each in outputs) <= _MAX_JSON_OUTPUTS
    if is_small and all(np.isfinite(each).all() for each in outputs):
        return to_json({"inputs": inputs})
    return to_json({"inputs": inputs, "parameters": {"binary_data_output": True}})
