"""Describes a model's options as OpenAPI query parameters."""

from servekit.api.served import Json, ServedModel

_JSON_TYPES = {"BOOL": "boolean", "INT32": "integer", "FP32": "number", "BYTES": "string"}


def query_parameters(model: ServedModel) -> list[Json]:
    schemas = (model.description or {}).get("options")
    if schemas is None:  # an archive of format 1 shows its options only as v2 inputs
        inputs = [each for each in model.tensors["inputs"] if each["name"] != "image"]
        schemas = {each["name"]: _schema_of_input(each) for each in inputs}
    return [_parameter(name, schema) for name, schema in schemas.items()]


def _schema_of_input(tensor: Json) -> Json:
    if tensor["shape"] != [1]:
        return {"type": "array", "items": {}}
    return {"type": _JSON_TYPES[tensor["datatype"]]}


def _parameter(name: str, schema: Json) -> Json:
    """A list or an object goes as JSON text. By default, OpenAPI would repeat the parameter."""
    types = [each.get("type") for each in schema.get("anyOf") or schema.get("oneOf") or [schema]]
    parameter = {"name": name, "in": "query", "description": schema.get("description", "")}
    if "array" not in types and "object" not in types:
        return parameter | {"schema": schema}
    if "string" in types:  # the server would take a JSON string's quotes as part of its text
        return parameter | {"schema": {"type": "string"}}
    return parameter | {"content": {"application/json": {"schema": schema}}}
