"""The toy task in docs/architecture.md takes one handler and one task module."""

import json
import sys

import pytest

import servekit.tasks
from servekit.bench.load.replies import find_problem, kind_of
from servekit.tasks.registry import task_of, tasks
from tests.support import code_blocks, plain

HANDLER, TASK_MODULE = code_blocks("docs/architecture.md", "python")


@pytest.fixture
def with_task(folder, monkeypatch):
    module = folder.write("more_tasks/brightness/__init__.py", TASK_MODULE)
    monkeypatch.setattr(
        servekit.tasks, "__path__", [*servekit.tasks.__path__, str(module.parents[1])]
    )
    tasks.cache_clear()
    yield folder
    tasks.cache_clear()
    del sys.modules["servekit.tasks.brightness"]


def test_the_commands_treat_a_new_result_by_its_task(with_task):
    with_task.write("handlers/brightness.py", HANDLER)
    with_task.write("models/brightness.yaml", "handler: brightness")
    record = with_task.build("brightness")
    with with_task.load("brightness") as model:
        (result,) = model.answer([plain((51, 51, 51))])
    assert task_of(record).describe(result) == ["20% bright"]

    body = json.dumps(result).encode()
    assert kind_of(body, record) == "brightness"
    assert find_problem("brightness", 200, body) is None
    assert find_problem("brightness", 200, b'{"brightness": 2}')
