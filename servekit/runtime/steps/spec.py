"""A pipeline's steps and conditions, as its YAML and its archive have them."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class _Keys(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Condition(_Keys):
    """A test of one step's result, or else `any` or `all` of other conditions."""

    step: str | None = None
    label: str | None = None
    min_score: float | None = None
    max_score: float | None = None
    matches: str | None = None
    any: list["Condition"] | None = Field(default=None, min_length=1)
    all: list["Condition"] | None = Field(default=None, min_length=1)

    def tests(self) -> Iterator["Condition"]:
        if self.step:
            yield self
        for part in self.any or self.all or ():
            yield from part.tests()

    @property
    def steps(self) -> list[str]:
        return [each.step for each in self.tests() if each.step]


class Step(_Keys):
    model: str
    options: dict[str, Any] = {}
    crops: str | None = None  # the step for each of whose boxes this one runs
    when: Condition | None = None

    @property
    def needs(self) -> list[str]:
        return ([self.crops] if self.crops else []) + (self.when.steps if self.when else [])


def in_order(steps: Mapping[str, Step]) -> list[str]:
    """Each step after those that it needs. Raises graphlib's CycleError."""
    return list(
        TopologicalSorter({name: each.needs for name, each in steps.items()}).static_order()
    )


def with_needs(names: Iterable[str], steps: Mapping[str, Step]) -> set[str]:
    found, left = set[str](), list(names)
    while left:
        if (name := left.pop()) not in found:
            found.add(name)
            left += steps[name].needs
    return found
