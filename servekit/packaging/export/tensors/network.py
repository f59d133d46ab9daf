"""The network of a TensorHandler: its graph, signature, defaults and example request."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from servekit.common.errors import UserError
from servekit.packaging.export.onnx_graphs import save_for_gpu
from servekit.packaging.export.openvino_graphs import read_onnx, save_graph
from servekit.packaging.export.reference import copy_torch_file, new_record
from servekit.packaging.export.tensors import signatures
from servekit.packaging.export.tensors.batching import mark_batched
from servekit.packaging.export.tensors.examples import read_example, small_request, working_example
from servekit.packaging.export.tensors.index_checks import add_index_checks
from servekit.packaging.export.tensors.signatures import Interface
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import CHECKPOINT_KEYS
from servekit.packaging.weights.sources import Source
from servekit.runtime.datatypes import DTYPES
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.handlers.tensor_inputs import ABSENT, complete_inputs
from servekit.runtime.messages import first_line, suggest
from servekit.runtime.protocols.v2.reading import EXAMPLE_BODY
from servekit.runtime.record import (
    DEFAULTS_FILE,
    ONNX_FILE,
    NetworkRecord,
    Signature,
    TensorSpec,
    describe_specs,
)
from servekit.runtime.types import NDArray, Tensors


def export_tensor_network(
    entry: NetworkEntry, source: Source, folder: Path, example_file: Path
) -> tuple[NetworkRecord, Engine]:
    """Write the graph to `folder` and open it. Writes `example_file` if the YAML names none."""
    unused = ("preprocess", "labels", "activation", "architecture", "arguments", *CHECKPOINT_KEYS)
    entry.refuse(unused, "a tensor model has no use for it")
    if entry.spec.precision != "fp32":
        raise entry.error(
            "precision", f"{entry.spec.precision} is for image models. Remove this key."
        )
    record = new_record(entry, source)
    own_example = example_file.read_bytes() if entry.model.spec.example else None
    try:
        interface = _store(entry, source, folder, record, own_example)
    except UserError:
        raise
    except Exception as error:  # each library raises its own
        problem = error if type(error) is ValueError else first_line(error)
        raise entry.error("weights", f"{source.path.name} can't be served: {problem}.") from None

    interface.defaults |= _yaml_defaults(entry, interface.inputs, record.scripted)
    for spec in interface.inputs:
        spec.optional |= spec.name in interface.defaults
    signature = record.signature = _named(interface, entry.spec.positional_names)
    places = {spec.own_name: str(place) for place, spec in enumerate(signature.inputs)}
    np.savez(folder / DEFAULTS_FILE, **{places[n]: each for n, each in interface.defaults.items()})  # type: ignore[arg-type]

    defaults = _renamed(interface.defaults, signature)
    engine = open_engine(folder, record, record.reference, threads=1)
    run = partial(_run, engine, signature, defaults)
    exported = _renamed(interface.example, signature)
    example = working_example(entry, run, signature, own_example, exported)
    for spec, output in zip(signature.outputs, run(example), strict=True):
        if len(spec.shape) != output.ndim:  # ONNX may leave an output's shape out
            spec.shape = [-1] * output.ndim
    entry.say(f"inputs: {describe_specs(signature.inputs)}")
    entry.say(f"outputs: {describe_specs(signature.outputs)}")
    reason: str | None = "its YAML says `batching: false`"
    if entry.spec.batching:
        reason = mark_batched(
            run, signature.inputs, complete_inputs(example, signature.inputs, defaults)
        )
    if reason:
        record.notes.append(f"requests will run one by one, as {reason}")
        entry.say(record.notes[-1])
    if own_example is None:
        example_file.write_bytes(small_request(run, signature, example))
    return record, engine


def _run(engine: Engine, signature: Signature, defaults: Tensors, given: Tensors) -> list[NDArray]:
    inputs = complete_inputs(given, signature.inputs, defaults)
    return engine.run(*(inputs.get(spec.name, ABSENT) for spec in signature.inputs))


def _store(
    entry: NetworkEntry, source: Source, folder: Path, record: NetworkRecord, example: bytes | None
) -> Interface:
    if source.kind == "onnx":
        interface = signatures.of_onnx(model := onnx.load(source.path))
        record.checks_indexes = add_index_checks(model)
        save_for_gpu(model, record, folder)
        save_graph(read_onnx(entry, folder / ONNX_FILE), folder / record.reference.file)
        return interface
    if source.kind == "pt2":
        return signatures.of_program(copy_torch_file(source, folder))
    if source.kind != "script":
        raise entry.error(
            "weights",
            "a tensor model needs its graph, and these are weights alone. Save it with "
            "torch.export.save or torch.jit.save, or as ONNX.",
        )
    if example is None:
        raise entry.model.error(
            ("example",),
            f"TorchScript doesn't tell its inputs' types. Name a file with {EXAMPLE_BODY}.",
        )
    return signatures.of_script(copy_torch_file(source, folder), read_example(entry, example, None))


def _yaml_defaults(entry: NetworkEntry, specs: Sequence[TensorSpec], scripted: bool) -> Tensors:
    by_name, defaults = {spec.name: spec for spec in specs}, {}
    if scripted and entry.spec.defaults:
        raise entry.error(
            "defaults",
            "TorchScript has its own. Set them in forward(), and use torch.jit.script, since a "
            "trace drops them.",
        )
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
    # With no length to follow, a default mask of 1 would keep length 1 and be silently broadcast.
    shared = {
        a for s in specs if not s.optional and s.name not in defaults for a in s.axes.values()
    }
    for name, array in defaults.items():
        spec = by_name[name]
        own = (1,) * (len(spec.shape) - array.ndim) + array.shape
        for place, side in enumerate(spec.shape):
            if side == -1 and own[place] == 1 and spec.axes.get(place) not in shared:
                raise entry.error(
                    "defaults",
                    f"no required input tells how long axis {place} of {name} is. Export the model "
                    "with one name for the axes that are equally long.",
                )
    return defaults


def _named(interface: Interface, is_positional: bool) -> Signature:
    for prefix, specs in {"INPUT": interface.inputs, "OUTPUT": interface.outputs}.items():
        for place, spec in enumerate(specs):
            spec.own_name = spec.name
            spec.name = f"{prefix}__{place}" if is_positional else spec.name
    return Signature(inputs=interface.inputs, outputs=interface.outputs)


def _renamed(by_own_name: Mapping[str, NDArray], signature: Signature) -> Tensors:
    return {s.name: by_own_name[s.own_name] for s in signature.inputs if s.own_name in by_own_name}
