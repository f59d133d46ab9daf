"""A handler's options: the model's YAML gives their defaults, and a request may override them."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from servekit.runtime.errors import BadRequest
from servekit.runtime.json_limits import check_values, count_values
from servekit.runtime.media.clips import Mode
from servekit.runtime.messages import quote, suggest

# pydantic reads numbers and booleans from text. These errors name the types that it does not.
_WANTS_JSON = ("list_type", "tuple_type", "set_type", "frozen_set_type", "dict_type", "model_type")


def _common(default: object, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, exclude=True, repr=False, **bounds)


class BaseOptions(BaseModel):
    """Subclass this as a handler's `Options`, with one pydantic field for each option."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The runtime reads these itself. A handler's own option may take one's name.
    frames: Mode = _common("auto", "The frames of a video or an animation to read.")
    frame_interval: float = _common(1, "With frames=auto, the most seconds between two.", gt=0)
    previews: int = _common(
        0, "Also return each picture that was read, with a longer side of this.", ge=0, le=4096
    )


def is_common(schema: type[BaseOptions], name: str) -> bool:
    return name in BaseOptions.model_fields and bool(schema.model_fields[name].exclude)


def common_option(options: BaseOptions, name: str) -> Any:
    is_ours = is_common(type(options), name)
    return getattr(options, name) if is_ours else BaseOptions.model_fields[name].default


def in_order(schema: type[BaseOptions]) -> list[str]:
    """The names of the handler's own options, and then those that every handler has."""
    return sorted(schema.model_fields, key=lambda name: is_common(schema, name))


OptionsT = TypeVar("OptionsT", bound=BaseOptions)
_NUMBERS = (int, float, float | None)


def parse_options(schema: type[OptionsT], values: Mapping[str, object]) -> OptionsT:
    """Validate options. Any value may come as JSON text, as forms and headers carry only text."""
    for name, value in values.items():
        if name not in schema.model_fields:
            raise BadRequest(f"Unknown option {quote(name)}. {suggest(name, schema.model_fields)}")
        if isinstance(value, str):
            check_values(count_values(value), f"Option {name}")
        # pydantic would take true for 1.
        if isinstance(value, bool) and schema.model_fields[name].annotation in _NUMBERS:
            raise BadRequest(f"Option {name} can't be {quote(value)}: it should be a number.")
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        raise BadRequest(f"Option {name} is required.")
    if problem["type"] in (*_WANTS_JSON, "literal_error"):
        value = from_json(values.get(name))
        if value is not None and not isinstance(value, str):
            return parse_options(schema, {**values, name: value})
    advice = " Write it as JSON." if problem["type"] in _WANTS_JSON else ""
    raise BadRequest(f"Option {name} can't be {quote(problem['input'])}: {problem['msg']}.{advice}")


def from_json(text: object) -> object:
    try:
        return json.loads(text) if isinstance(text, str) else None
    except (ValueError, RecursionError):
        return None
