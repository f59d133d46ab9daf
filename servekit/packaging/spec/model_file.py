"""Reading a model's YAML, with errors that name the file, the line, the key and the fix."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from servekit.common.archive import NAME_PATTERN
from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.project import Project
from servekit.packaging.spec import schema
from servekit.packaging.spec.schema import ModelSpec, NetworkSpec
from servekit.runtime.messages import quote, suggest
from servekit.runtime.steps.spec import Condition, Step

Key = tuple[str, ...]  # the path to a key, such as ("networks", "model", "weights")
Say = Callable[[str], None]  # prints one line of a build's report

_OUR_KEY_FOR = {"minWorkers": "workers", "maxWorkers": "workers", "deviceType": "device"}
_SECTIONS: dict[Key, type[BaseModel]] = {
    (): ModelSpec,
    ("limits",): schema.LimitsSpec,
    ("gpu",): schema.GpuSpec,
    ("tunedFor",): schema.HardwareSpec,
    ("networks",): NetworkSpec,
    ("networks", "preprocess"): schema.PreprocessSpec,
    ("steps",): Step,
}


@dataclass(frozen=True)
class ModelFile:
    project: Project
    path: Path
    spec: ModelSpec
    lines: dict[Key, int]

    @property
    def name(self) -> str:
        return self.path.stem

    def error(self, key: Key, problem: str, kind: type[UserError] = UserError) -> UserError:
        return kind(_located(self.path, self.lines, key, problem))

    def existing_path(self, key: Key, written: str) -> Path:
        path = self.project.path(written)
        if not path.exists():
            raise self.error(
                key, f"there is no {written}. Give a path from the project's folder, or a full one."
            )
        return path


@dataclass(frozen=True)
class NetworkEntry:
    """One network of a model that is being built: its keys, its errors and its report."""

    model: ModelFile
    name: str
    say: Say

    @property
    def spec(self) -> NetworkSpec:
        return self.model.spec.networks[self.name]

    def error(self, key: str, problem: str, kind: type[UserError] = UserError) -> UserError:
        return self.model.error(("networks", self.name, key), problem, kind)

    def with_keys(self, **keys: object) -> "NetworkEntry":
        """The same network, as if the YAML had these values."""
        networks = self.model.spec.networks | {self.name: self.spec.model_copy(update=keys)}
        spec = self.model.spec.model_copy(update={"networks": networks})
        return replace(self, model=replace(self.model, spec=spec))

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Raise if the YAML gives any of these keys a value."""
        for key in keys:
            if getattr(self.spec, key):
                raise self.error(key, f"{reason}. Remove this key.")

    def existing_path(self, key: str) -> Path:
        return self.model.existing_path(("networks", self.name, key), getattr(self.spec, key))


def read_model_file(project: Project, path: Path) -> ModelFile:
    if not re.fullmatch(NAME_PATTERN, path.stem) or ".." in f"{path.stem}.mar":
        raise UserError(
            f"{path}: a model's name may hold only letters, digits, '_', '-' and single dots. "
            "Rename the file."
        )
    text = read_text(path)
    try:
        fields = yaml.safe_load(text)
        lines = _key_lines(path, yaml.compose(text, yaml.SafeLoader), ())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML "
            f"({getattr(error, 'problem', error)}). Indent with spaces, and put a space after "
            "each colon."
        ) from None
    if not isinstance(fields, dict):
        raise UserError(f"{path}: expected lines of `key: value`, such as `handler: classifier`.")
    try:
        # A section whose lines are all commented out is left as null.
        spec = ModelSpec.model_validate({k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        problems = [_located(path, lines, *_explain(problem)) for problem in error.errors()]
        raise UserError("\n".join(problems)) from None
    return ModelFile(project, path, spec, lines)


def _key_lines(path: Path, node: yaml.Node | None, parent: Key) -> dict[Key, int]:
    lines: dict[Key, int] = {}
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            key, line = (*parent, str(name.value)), name.start_mark.line + 1
            if key in lines:  # PyYAML would silently keep the last value
                problem = f"already set on line {lines[key]}. Keep one of the two."
                raise UserError(_located(path, {key: line}, key, problem))
            lines |= {key: line} | _key_lines(path, value, key)
    elif isinstance(node, yaml.SequenceNode):
        for index, value in enumerate(node.value):
            key = (*parent, str(index))
            lines |= {key: value.start_mark.line + 1} | _key_lines(path, value, key)
    return lines


def _located(path: Path, lines: dict[Key, int], key: Key, problem: str) -> str:
    line = next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), None)
    return f"{path}{f', line {line}' if line else ''}: {'.'.join(key)}: {problem}"


def _explain(problem: ErrorDetails) -> tuple[Key, str]:
    key = tuple(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        if key[-1] in _OUR_KEY_FOR:
            return key, f"unknown key. Use {_OUR_KEY_FOR[key[-1]]!r}."
        if len(key) == 1 and key[0] in NetworkSpec.model_fields:
            return key, "this key belongs to a network. Indent it under one in `networks`."
        fields = _SECTIONS.get(key[:-1][::2], Condition).model_fields  # [::2] skips a name
        names = [field.alias or name for name, field in fields.items()]
        return key, f"unknown key. {suggest(key[-1], names)}"
    if problem["type"] == "missing":
        return key, "this key is required. Add it."
    if problem["type"] in ("model_type", "dict_type"):
        return key, f"can't be {quote(problem['input'])}: use indented lines of `key: value`."
    if problem["type"] == "string_type" and isinstance(problem["input"], bool):
        return key, "YAML reads yes, no, on and off as true and false. Put the word in quotes."
    advice = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return key, f"can't be {quote(problem['input'])}: {advice}."
