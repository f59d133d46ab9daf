"""What Ultralytics' and RF-DETR's exporters write into a graph about its task and its input."""

import ast
import json
import zipfile
from dataclasses import dataclass
from typing import Any

from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights.sources import Source
from servekit.runtime.types import Json

_RF_DETR_KEY = "rfdetr_inference"
_LITERAL_KEYS = ("names", "imgsz", "stride", "args", "kpt_shape")  # in ONNX, as Python's text


@dataclass(frozen=True)
class GraphMetadata:
    task: str | None = None  # such as detect, segment, pose, obb or classify
    labels: list[str] | None = None
    size: tuple[int, int] | None = None  # the height and width that the export was made for
    preprocess: PreprocessSpec = PreprocessSpec()  # noqa: RUF009 (it is frozen)
    stride: int | None = None
    has_nms: bool | None = None
    is_detr: bool = False
    keypoint_values: int = 0  # for each box


def read_metadata(entry: NetworkEntry, source: Source) -> GraphMetadata:
    try:
        if source.kind == "onnx":
            return _of_onnx(source)
        if source.kind == "script":
            with zipfile.ZipFile(source.path) as saved:
                for name in saved.namelist():
                    if name.endswith("/extra/config.txt") and b'"names"' in saved.read(name):
                        return _of_ultralytics(json.loads(saved.read(name)))
    except (ValueError, SyntaxError, LookupError, TypeError) as error:
        entry.say(f"warning: ignored the graph's metadata, which can't be read ({error!r})")
    return GraphMetadata()


def _of_onnx(source: Source) -> GraphMetadata:
    import onnx

    model = onnx.load(source.path, load_external_data=False)
    fields = {each.key: each.value for each in model.metadata_props}
    if _RF_DETR_KEY in fields:
        outputs = {each.name: each.type.tensor_type.shape.dim for each in model.graph.output}
        written = json.loads(fields[_RF_DETR_KEY])
        return _of_rf_detr(written, outputs[written["outputs"]["pred_logits"]][-1].dim_value)
    literals = {key: ast.literal_eval(fields[key]) for key in _LITERAL_KEYS if key in fields}
    return _of_ultralytics(fields | literals)


def _of_ultralytics(fields: Json) -> GraphMetadata:
    names = fields.get("names") or []
    if isinstance(names, dict):
        names = [names[index if index in names else str(index)] for index in range(len(names))]
    size = fields.get("imgsz")
    height, width = (size, size) if isinstance(size, int) else size or (0, 0)
    is_detr = "RTDETR" in fields.get("head", "") or "rtdetr" in _plain(fields.get("description"))
    keys: Json = {"mean": 0, "std": 1} if "task" in fields else {}
    if fields.get("task") == "classify" and height:
        keys |= {"size": [height, width], "resize": height if height == width else [height, width]}
    elif is_detr:
        keys["antialias"] = False
    count, values = fields.get("kpt_shape") or (0, 0)
    return GraphMetadata(
        task=fields.get("task"),
        labels=[" ".join(str(each).split()) for each in names] or None,
        size=(height, width) if height else None,
        preprocess=PreprocessSpec.model_validate(keys),
        stride=fields.get("stride"),
        has_nms=bool(fields["args"].get("nms")) if "args" in fields else None,
        is_detr=is_detr,
        keypoint_values=count * values,
    )


def _plain(text: Any) -> str:
    return str(text).lower().replace("-", "")


def _of_rf_detr(fields: Json, scores: int) -> GraphMetadata:
    """Class numbers may have gaps, as COCO's do. A class with no name gets its number as one."""
    names = fields["class_id_to_name"]
    keys = {
        "size": fields["input_shape"][2:],
        "mean": fields["means"],
        "std": fields["stds"],
        "antialias": fields["resize_antialias"],
    }
    return GraphMetadata(
        task=fields["task"],
        labels=[names.get(str(n), str(n)) for n in range(scores or fields["num_classes"] + 1)],
        preprocess=PreprocessSpec.model_validate(keys),
        is_detr=True,
    )
