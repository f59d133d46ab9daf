"""Describes a handler's options in JSON Schema, for the server's OpenAPI document."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import NullableSchema

from servekit.runtime.handlers.options import BaseOptions, from_json, in_order
from servekit.runtime.types import Json


class _Generator(GenerateJsonSchema):
    def nullable_schema(self, schema: NullableSchema) -> JsonSchemaValue:
        """A URL has no way to write null, so an optional value has only its own type."""
        return self.generate_inner(schema["schema"])

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> JsonSchemaValue:
        """Allow any value for a type that JSON Schema can't describe."""
        return {}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def options_schema(options: type[BaseOptions], defaults: Mapping[str, object]) -> Json:
    """Return each option's schema, by name and with no references. `defaults` are the YAML's."""
    whole = options.model_json_schema(by_alias=False, schema_generator=_Generator)
    definitions = {f"#/$defs/{name}": each for name, each in whole.pop("$defs", {}).items()}
    schemas: Json = _standalone(whole, definitions)["properties"]
    for name in schemas.keys() & defaults.keys():
        schemas[name]["default"] = _as_typed(defaults[name], schemas[name].get("type"))
    return {name: _standalone(schemas[name], {}) for name in in_order(options) if name in schemas}


def _standalone(node: Any, definitions: Mapping[str, Json]) -> Any:
    """Copy a schema with its references written out. A type allows any value where it recurs."""
    if isinstance(node, list):
        return [_standalone(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    if isinstance(reference := node.get("$ref"), str):
        others = {key: each for key, each in definitions.items() if key != reference}
        beside = {key: each for key, each in node.items() if key != "$ref"}
        return _standalone(definitions.get(reference, {}) | beside, others)
    return {
        key: _standalone(value, definitions)
        for key, value in node.items()
        if not (key == "default" and _is_unwritable(value))
        if not (key == "discriminator" and "oneOf" in node)  # it maps values to references
    }


def _as_typed(value: object, json_type: object) -> object:
    """Any option may be written as JSON text, but a schema's default must have its type."""
    if json_type == "string" and isinstance(value, int | float | list):
        return json.dumps(value)
    if json_type not in ("string", None) and isinstance(value, str):
        return from_json(value)
    return value


def _is_unwritable(default: object) -> bool:
    """Whether a client has no way to send this default, as with None or infinity."""
    try:
        return json.dumps(default, allow_nan=False) == "null"
    except (TypeError, ValueError):
        return True
