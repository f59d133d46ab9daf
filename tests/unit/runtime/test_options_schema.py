"""The JSON Schema of a handler's options."""

import json
from enum import Enum
from fractions import Fraction
from math import inf
from typing import Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field

from servekit.runtime import DocumentOptions
from servekit.runtime.handlers.options_schema import options_schema


class Mode(Enum):
    FAST = "fast"
    EXACT = "exact"


class Zone(BaseModel):
    kind: Literal["zone"] = "zone"
    inside: list["Zone"] = []


class Spot(BaseModel):
    kind: Literal["spot"]


class Ratio(Fraction):
    pass


class Options(DocumentOptions):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    count: int = Field(default=5, ge=1, description="How many.", alias="n")
    floor: float | None = None
    ceiling: float = inf
    mode: Mode = Mode.FAST
    place: Zone | Spot = Field(default=Zone(), discriminator="kind")
    ratio: Ratio | None = None


def test_each_option_has_a_schema_that_stands_alone():
    schemas = options_schema(Options, {})
    assert schemas.keys() == Options.model_fields.keys()
    assert list(schemas)[:3] == ["pages", "count", "floor"]  # a handler's own come first
    assert "$defs" not in json.dumps(schemas, allow_nan=False)
    count = {"type": "integer", "minimum": 1, "default": 5, "description": "How many."}
    assert schemas["count"] == count
    assert schemas["floor"] == schemas["ceiling"] == {"type": "number"}
    assert (schemas["mode"]["enum"], schemas["mode"]["default"]) == (["fast", "exact"], "fast")
    assert schemas["ratio"] == {}
    place = Draft202012Validator(schemas["place"])
    assert place.is_valid({"kind": "zone", "inside": [{"inside": []}]})
    assert not place.is_valid({"kind": "zone", "inside": 1})


@pytest.mark.parametrize(
    ("name", "written", "shown"),
    [
        ("count", 2, 2),
        ("floor", "1e-3", 0.001),  # YAML reads this as text
        ("floor", None, None),
        ("pages", [1, 3], "[1, 3]"),
        ("pages", "2-", "2-"),
    ],
)
def test_the_yamls_default_is_shown_in_the_schemas_type(name, written, shown):
    assert options_schema(Options, {name: written})[name].get("default") == shown
