"""Finding a model's task. Each module of this package that defines `TASK` adds one."""

import importlib
import pkgutil
from functools import cache
from typing import Any

import servekit.tasks
from servekit.runtime.handlers.base import Handler
from servekit.runtime.handlers.document import DocumentHandler
from servekit.runtime.record import Record
from servekit.tasks.base import Task

ANY_JSON = Task()


@cache
def tasks() -> dict[str, Task]:
    """By name."""
    names = (each.name for each in pkgutil.iter_modules(servekit.tasks.__path__))
    modules = (importlib.import_module(f"servekit.tasks.{name}") for name in names)
    return {module.TASK.name: module.TASK for module in modules if hasattr(module, "TASK")}


def task_named(name: str | None) -> Task:
    return tasks().get(name or "", ANY_JSON)


def task_of(record: Record | None, result: Any = None, handler: Handler | None = None) -> Task:
    """The task that an archive declares.

    Older archives, foreign ones and users' handlers may declare none. Their task is then inferred
    from their loaded handler, or else from one of their results.
    """
    if record and record.task:
        return task_named(record.task).of(record)
    if handler:
        return task_named("ocr" if isinstance(handler, DocumentHandler) else "classifier")
    return next((task for task in tasks().values() if task.recognises(result)), ANY_JSON)
