"""Importing the handler that an archive holds."""

import importlib.util
import inspect
import sys
import uuid
from pathlib import Path

from servekit.runtime.handlers.base import Handler
from servekit.runtime.record import HANDLER_DIR


def import_handler(folder: Path) -> type[Handler]:
    """Import the handler under a unique module name, so that two archives' handlers never clash."""
    name = f"servekit_handler_{uuid.uuid4().hex[:8]}"
    spec = importlib.util.spec_from_file_location(name, folder / HANDLER_DIR / "__init__.py")
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    own = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, Handler)
        if value.__module__.startswith(name)
    }
    leaves = [each for each in own if not own.intersection(each.__subclasses__())]
    if len(leaves) != 1:
        found = ", ".join(sorted(each.__name__ for each in leaves)) or "none"
        raise TypeError(f"A handler must define one subclass of a handler class; found {found}.")
    return leaves[0]


def forget_modules(name: str) -> None:
    """Free a handler's modules, given the name of any of them."""
    package = name.partition(".")[0]
    for each in [each for each in [*sys.modules] if each.startswith(package)]:
        del sys.modules[each]
