"""Every command, flag, key, make target and Python name of each release is still there.

Each function in SURFACES lists facts about the code. The recorded facts are what the same function
listed for that release.
"""

import importlib
import inspect
import re

import pytest
import typer
import yaml

from servekit.bench.analysis.comparison import Comparison
from servekit.bench.analysis.result import Result
from servekit.bench.load.replies import reply_kinds
from servekit.cli.main import app
from servekit.common.stores import Store
from servekit.packaging.spec.schema import ModelSpec
from servekit.planning.result import FleetPlan
from servekit.tuning.outcome import Outcome
from tests.released import RELEASES, read_bundle
from tests.support import ROOT

# Users write or call these constructors. servekit itself makes the handlers and the networks.
PUBLIC_CONSTRUCTORS = {"Counter", "Gauge", "Histogram", "Model"}


def command_facts():
    root = typer.main.get_command(app)
    for name, command in {"servekit": root, **root.commands}.items():
        # A value may become optional, since a caller that still gives it keeps working.
        required = sum(each.required for each in command.params)
        yield from (f"{name} requires {n} values" for n in range(required, len(command.params) + 1))
        context = typer.Context(command)
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for place, each in enumerate(arguments, 1):
            yield f"{name} argument {place} takes {'many' if each.nargs == -1 else 'one'}"
        for option in (each for each in command.params if each not in arguments):
            for flag in option.opts:
                yield from (f"{name} {flag} {fact}" for fact in option_facts(option, context))
    yield from (f"help is {flag}" for flag in root.context_settings["help_option_names"])


def option_facts(option, context):
    yield "is a switch" if option.is_flag else "takes a value"
    stated = re.search(r"\[default: (.*?)\]", option.help or "")
    default = stated[1] if option.default is None and stated else option.default
    is_number = type(default) in (int, float)
    yield f"defaults to {default:g}" if is_number else f"defaults to {default}"
    if option.multiple:
        yield "may be repeated"
    if option.envvar:
        yield f"reads {option.envvar}"
    if choices := re.search(r" [\[<](\w+(?:\|\w+)+)", option.get_help_record(context)[0]):
        yield from (f"may be {choice}" for choice in choices[1].split("|"))


def schema_facts(model, name, with_defaults=False):
    whole = model.model_json_schema()

    def walk(node, path, within=()):
        if (reference := node.get("$ref")) and reference not in within:  # a type may hold itself
            definition = whole["$defs"][reference.rpartition("/")[2]]
            yield from walk(definition, path, (*within, reference))
        for choice in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"{path} may be {choice}"
        for each in node.get("anyOf", []):
            yield from walk(each, path, within)
        inner = [node.get("items"), node.get("additionalProperties")]
        for each in [*inner, *node.get("patternProperties", {}).values()]:
            if isinstance(each, dict):
                yield from walk(each, f"{path}[]", within)
        for key, each in node.get("properties", {}).items():
            yield f"{path}.{key}"
            if with_defaults and "default" in each and not isinstance(each["default"], dict):
                yield f"{path}.{key} defaults to {each['default']}"
            yield from walk(each, f"{path}.{key}", within)

    return walk(whole, name)


def yaml_facts():
    yield from schema_facts(ModelSpec, "model", with_defaults=True)
    yield from schema_facts(Store, "store", with_defaults=True)


def saved_json_facts():
    models = {"result": Result, "tune": Outcome, "comparison": Comparison, "plan": FleetPlan}
    for name, model in models.items():
        yield from schema_facts(model, name)
    # Each task adds a kind of reply, so the schema lists none.
    yield from (f"result.targets[].reply may be {kind}" for kind in reply_kinds())


def checkout_facts():
    makefile = (ROOT / "Makefile").read_text()
    yield from (f"make {name}" for name in re.findall(r"^([a-z-]+):", makefile, re.M))
    yield from (f"make {name}=" for name in re.findall(r"^(\w+) \?=", makefile, re.M))
    yield from (f"models/{path.name}" for path in (ROOT / "models").glob("*.yaml"))


def python_facts():
    for module in map(importlib.import_module, ("servekit", "servekit.runtime")):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if inspect.isfunction(value):
                yield from signature_facts(value, path)
            elif inspect.isclass(value) and is_ours(value):
                yield from class_facts(value, path)


def is_ours(value):
    return value.__module__.startswith("servekit")


def class_facts(kind, path):
    for base in kind.__mro__[1:]:
        if base is Exception or base.__name__ in ("RequestError", "BaseOptions", "BaseModel"):
            yield f"{path} is a {base.__name__}"
    yield f"{path} requires hooks {sorted(getattr(kind, '__abstractmethods__', ()))}"
    yield from (f"{path} has option {name}" for name in getattr(kind, "model_fields", ()))
    special = {"__call__", "__enter__", "__exit__"}
    if kind.__name__ in PUBLIC_CONSTRUCTORS:
        special.add("__init__")
    for name in {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}:
        if name.startswith(("_", "model_")) and name not in special:
            continue
        member = getattr(kind, name)
        yield f"{path}.{name}"
        if inspect.isfunction(member):
            yield from signature_facts(member, f"{path}.{name}")
        elif isinstance(member, int):
            yield f"{path}.{name} is {member}"


def signature_facts(function, path):
    required = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} takes {each.kind.description} arguments"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{path} takes {each.name} in place {place}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{path} takes {each.name} by name"
        if each.default is each.empty:
            required.append(each.name)
        else:
            yield f"{path} {each.name} defaults to {each.default!r}"
    yield f"{path} requires {required}"


SURFACES = {
    "commands": command_facts,
    "yaml": yaml_facts,
    "saved-json": saved_json_facts,
    "checkout": checkout_facts,
    "python": python_facts,
}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("surface", SURFACES)
def test_nothing_was_removed_or_changed(release, surface):
    recorded = set(read_bundle(f"{release}/surface.txt")[surface].splitlines())
    assert recorded
    assert sorted(recorded - set(SURFACES[surface]())) == []


@pytest.mark.parametrize("release", RELEASES)
def test_the_shipped_model_files_are_still_valid(release):
    files = read_bundle(f"{release}/project.txt")
    models = [yaml.safe_load(text) for path, text in files.items() if path.startswith("models/")]
    assert len(models) >= 4
    for keys in models:
        assert ModelSpec.model_validate(keys).model_dump(by_alias=True, exclude_unset=True) == keys
