"""The OpenAPI document: the routes in openapi.yaml, and each served model's own."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import yaml

import servekit.tasks
from servekit import __version__
from servekit.api.options import query_parameters
from servekit.api.served import Json, ServedModel


def openapi(models: Sequence[ServedModel]) -> Json:
    common = _common_part()
    paths = {path: {"post": operation} for model in models for path, operation in _routes(model)}
    return common | {"paths": paths | common["paths"]}


@cache
def _common_part() -> Json:
    common: Json = yaml.safe_load(files(__package__).joinpath("openapi.yaml").read_bytes())
    common["info"]["version"] = __version__
    for file in sorted(Path(servekit.tasks.__file__).parent.glob("*/reply.yaml")):
        name = _reply_name(file.parent.name)
        with_frames = {"allOf": [_reference("schemas", "Frames")]}
        common["components"]["schemas"][name] = yaml.safe_load(file.read_bytes()) | with_frames
        common["components"]["responses"][name] = _results(_reference("schemas", name))
    common["components"]["responses"]["AnyReply"] = _results({"description": "Any JSON value."})
    return common


def _routes(model: ServedModel) -> Iterator[tuple[str, Json]]:
    name, predict = quote(model.name, safe=""), _predict(model)
    for version in [""] * model.is_default + [quote(model.version, safe="")]:
        key = f"{name}/{version}" if version else name
        yield f"/predictions/{key}", predict | {"operationId": f"predict/{key}"}
        if model.record:
            route = f"/v2/models/{name}/versions/{version}" if version else f"/v2/models/{name}"
            yield f"{route}/infer", _infer(model) | {"operationId": f"infer/{key}"}


def _predict(model: ServedModel) -> Json:
    if model.takes_tensors:
        return _infer(model)
    body = reply = "Unknown"
    if model.record:
        body, reply = "Files", _reply_name(model.record.task or "")
        reply = reply if reply in _common_part()["components"]["responses"] else "AnyReply"
    operation = _operation(model, "Predict", _reference("requestBodies", body), reply)
    operation["parameters"] += query_parameters(model)
    return operation


def _infer(model: ServedModel) -> Json:
    inputs, outputs = model.tensors["inputs"], model.tensors["outputs"]
    output = {"type": "object", "properties": {"name": {"enum": [o["name"] for o in outputs]}}}
    request = {
        "type": "object",
        "required": ["inputs"],
        "properties": {
            "id": {"type": "string"},
            "inputs": {"type": "array", "items": {"anyOf": [_input(each) for each in inputs]}},
            "outputs": {"type": "array", "items": output | {"required": ["name"]}},
        },
    }
    body = {"required": True, "content": {"application/json": {"schema": request}}}
    return _operation(model, "Infer from tensors", body, "Inference")


def _input(tensor: Json) -> Json:
    need = "Optional" if tensor["optional"] else "Required"
    return _reference("schemas", "Tensor") | {
        "description": f"{need}: {tensor['name']} {tensor['datatype']} {tensor['shape']}",
        "properties": {key: {"const": tensor[key]} for key in ("name", "datatype")},
    }


def _operation(model: ServedModel, verb: str, body: Json, reply: str) -> Json:
    return {
        "summary": f"{verb} with {model.name}, version {model.version}",
        "description": "\n\n".join(model.warnings),
        "tags": [model.name],
        "parameters": [_reference("parameters", "Deadline")],
        "requestBody": body,
        "responses": {
            "200": _reference("responses", reply),
            "default": _reference("responses", "Error"),
        },
    }


def _results(result: Json) -> Json:
    """Describe the reply to one file or to several, from the schema of one file's result."""
    outcomes = {"type": "array", "items": {"anyOf": [result, _reference("schemas", "Error")]}}
    several = {"type": "object", "required": ["results"], "properties": {"results": outcomes}}
    return {
        "description": "The file's result. Several files give `results`, in the order sent.",
        "content": {"application/json": {"schema": {"anyOf": [result, several]}}},
    }


def _reply_name(task: str) -> str:
    return f"{task.capitalize()}Reply"


def _reference(section: str, name: str) -> Json:
    return {"$ref": f"#/components/{section}/{name}"}
