"""Exporting a network's reference graph, which every faster engine is checked against.

The reference is a torch program or TorchScript, or for ONNX weights an OpenVINO graph in fp32.
onnx and timm each take about a second to import, so only the weights that need them import them.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from servekit.common.samples import photo
from servekit.packaging.export import openvino_graphs
from servekit.packaging.export.preprocessing.recipes import describe_recipe, resolve_recipe
from servekit.packaging.export.preprocessing.verification import verified_recipe
from servekit.packaging.export.proof import Exported
from servekit.packaging.export.scoring.activations import decide_activation, is_one_row_each
from servekit.packaging.export.scoring.final_activation import find_final_activation
from servekit.packaging.export.torch_modules import export_module
from servekit.packaging.export.torchscript import describe_script_input
from servekit.packaging.export.variants import OPENVINO_FP32, TORCH_FP32
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import CHECKPOINT_KEYS, PreprocessSpec
from servekit.packaging.weights import paddle
from servekit.packaging.weights.labels import imagenet_labels, labels_fit, read_labels
from servekit.packaging.weights.loaded import DefaultPreprocessing
from servekit.packaging.weights.sources import Source
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.engines.checking import TOLERANCE, rows_are_independent
from servekit.runtime.engines.torch_programs import SCRIPT_SUFFIX, load_program, load_script
from servekit.runtime.media.fitting import fit
from servekit.runtime.messages import first_line
from servekit.runtime.record import ACTIVATION_FILE, LABELS_FILE, NetworkRecord, Preprocess
from servekit.runtime.types import NDArray

GRAPHS = ("onnx", "pt2", "script")


def export_reference(
    entry: NetworkEntry, source: Source, folder: Path, own_labels: list[str] | None = None
) -> Exported:
    """Write the reference graph, the labels and the activation to `folder`, and open the graph."""
    record, labels, declared = new_record(entry, source), yaml_labels(entry) or own_labels, None
    if source.kind == "paddle":
        from servekit.packaging.export.paddle.paddle_graphs import convert_paddle

        network = None  # it has no recipe and no activation
        convert_paddle(entry, source, record, folder)
    elif source.kind in GRAPHS:
        network = copy_graph(entry, source, record, folder)
    else:
        from servekit.packaging.weights.modules import load_module

        loaded = load_module(entry, source, labels)
        labels, declared = labels or loaded.labels, loaded.activation
        record.preprocess = verified_recipe(entry, loaded.preprocessing)
        network = export_module(entry, loaded.module, record, folder)
    engine, outputs = open_engine(folder, record, record.reference, threads=1), None
    if record.preprocess:
        entry.say(f"preprocessing: {describe_recipe(record.preprocess)}")
        outputs = checked_outputs(entry, engine, record.preprocess, labels)
    if outputs is not None or entry.spec.activation:
        final = find_final_activation(network)
        record.activation, remaining = decide_activation(entry, outputs, final, declared, labels)
        (folder / ACTIVATION_FILE.format(entry.name)).write_text(f"{remaining}\n", "utf-8")
    if labels:
        write_labels(folder, labels)
    return Exported(record, engine)


def write_labels(folder: Path, labels: list[str]) -> None:
    (folder / LABELS_FILE).write_text("".join(f"{each}\n" for each in labels), "utf-8")


def copy_graph(entry: NetworkEntry, source: Source, record: NetworkRecord, folder: Path) -> Any:
    """Take weights that are a whole graph already, and return that graph."""
    if source.kind == "onnx":
        return _convert_onnx(entry, source.path, record, folder)
    return _copy_torch_graph(entry, source, record, folder)


def new_record(entry: NetworkEntry, source: Source) -> NetworkRecord:
    reference = OPENVINO_FP32 if source.kind in ("onnx", "paddle") else TORCH_FP32
    return NetworkRecord(
        weights="random" if source.kind == "random" else entry.spec.weights,
        revision=source.revision,
        sha256=source.sha256,
        reference=reference,
        tuned=reference,
        scripted=source.kind == "script",
    )


def copy_torch_file(source: Source, folder: Path) -> Path:
    """Copy a .pt2 or TorchScript file to where the torch engine looks for it."""
    target = folder / TORCH_FP32.file
    if source.kind == "script":
        target = target.with_suffix(SCRIPT_SUFFIX)
    return shutil.copyfile(source.path, target)


def refuse_unused_keys(entry: NetworkEntry, source: Source) -> None:
    written = entry.spec.model_dump(by_alias=True, exclude_unset=True)
    if keys := written.keys() & {"positionalNames", "defaults", "batching"}:
        raise entry.error(min(keys), "only `handler: tensor` uses it. Remove this key.")
    if source.kind != "state_dict":
        entry.refuse(CHECKPOINT_KEYS, "only a state dict uses it")
    if source.kind not in ("state_dict", "random", "timm", "torchvision"):
        entry.refuse(["arguments"], "only an architecture of timm or torchvision takes them")
    if source.kind == "paddle":
        entry.refuse(["preprocess", "activation"], f"{paddle.SETTINGS_FILE} decides it")


def yaml_labels(entry: NetworkEntry) -> list[str] | None:
    if entry.spec.labels is None:
        return None
    if entry.spec.labels.lower() == "imagenet":
        return imagenet_labels()
    labels = read_labels(entry.existing_path("labels"))
    if not labels:
        raise entry.error("labels", f"{entry.spec.labels} is empty. Write one label a line.")
    return labels


def _load_torch_graph(entry: NetworkEntry, source: Source, path: Path) -> Any:
    try:
        return load_script(path) if source.kind == "script" else load_program(path)
    except Exception as error:
        save = "torch.jit.save" if source.kind == "script" else "torch.export.save"
        raise entry.error(
            "weights", f"{source.path} can't be loaded ({first_line(error)}). Use {save}."
        ) from None


def _copy_torch_graph(
    entry: NetworkEntry, source: Source, record: NetworkRecord, folder: Path
) -> Any:
    network = _load_torch_graph(entry, source, copy_torch_file(source, folder))
    if record.scripted:
        describe_script_input(entry, network, record)
    else:
        _describe_input(entry, _program_input(network), record)
    return network


def _convert_onnx(entry: NetworkEntry, path: Path, record: NetworkRecord, folder: Path) -> Any:
    from servekit.packaging.export import onnx_graphs

    graph = openvino_graphs.read_onnx(entry, path)
    _describe_input(entry, _onnx_input(graph), record)
    graph = openvino_graphs.with_normalisation(graph, record)
    openvino_graphs.save_graph(graph, folder / OPENVINO_FP32.file)
    return onnx_graphs.copy_for_gpu(path, record, folder)


def input_shape(entry: NetworkEntry, source: Source) -> list[int | None]:
    """The shape of a .pt2 or ONNX graph's one input. None is any length."""
    if source.kind == "onnx":
        graph = openvino_graphs.read_onnx(entry, source.path)
        names, shape = [each.any_name for each in graph.inputs], _onnx_input(graph)
    else:
        program = _load_torch_graph(entry, source, source.path)
        names, shape = program.graph_signature.user_inputs, _program_input(program)
    if len(names) > 1:
        raise entry.error(
            "weights",
            f"this graph takes {', '.join(map(str, names))}. Export it with the image as its only "
            "input, or use `handler: tensor`.",
        )
    return shape


def _program_input(program: Any) -> list[int | None]:
    first = program.graph_signature.user_inputs[0]
    shape = next(node for node in program.graph.nodes if node.name == first).meta["val"].shape
    return [side if isinstance(side, int) else None for side in shape]


def _onnx_input(graph: Any) -> list[int | None]:
    return [n.get_length() if n.is_static else None for n in graph.inputs[0].partial_shape]


def _describe_input(
    entry: NetworkEntry, shape: Sequence[int | None], record: NetworkRecord
) -> None:
    """Set the batch size, layout and recipe from a graph's input shape. None is any length."""
    record.fixed_batch = shape[0]
    if entry.spec.preprocess is None:
        return
    depth = next((n for n in (3, 1) if len(shape) == 4 and n in (shape[1], shape[3])), None)
    if depth is None:
        raise entry.error(
            "preprocess", f"is for RGB or grey images, and this graph takes {list(shape)}."
        )
    record.channels_last = shape[1] != depth
    size = list(shape[1:3] if record.channels_last else shape[2:])
    default = PreprocessSpec.model_validate(
        {"size": size if all(size) else None, "channels": "grey" if depth == 1 else "rgb"}
    )
    if default.size and entry.spec.preprocess.size not in (None, default.size):
        raise entry.error("preprocess", f"the graph takes only size {size}. Remove `size`.")
    record.preprocess = resolve_recipe(entry, DefaultPreprocessing(default))


def checked_outputs(
    entry: NetworkEntry, engine: Engine, recipe: Preprocess, labels: list[str] | None
) -> NDArray:
    """Run widely different images, check the network's first output, and return it."""
    shape = (2, recipe.height, recipe.width, 3)
    batch = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    batch[1] //= 4
    together, alone = engine.run(batch)[0], engine.run(batch[:1])[0]
    if not rows_are_independent([together[:1]], [[alone]], TOLERANCE["fp32"]):
        raise entry.error(
            "weights",
            "an image's output is not a number, or depends on the other images in its batch. "
            "Export the model again after model.eval().",
        )
    if not is_one_row_each(together):
        return together
    if labels and not labels_fit(len(labels), together[0].size):
        raise entry.error(
            "labels",
            f"there are {len(labels)} labels, and the network gives {together[0].size} scores. "
            "List one label for each, in order.",
        )
    photos = [fit(photo(name), recipe) for name in ("cat", "galaxies", "tissue")]
    return np.concatenate([together, engine.run(np.stack(photos))[0]])
