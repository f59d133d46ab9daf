"""Answers each line of input, a request with the server's models, with a line of its reply."""

import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from servekit.api.routes import answer
from servekit.api.served import ServedModel
from servekit.front.reports import Message, ModelStatus
from servekit.runtime.record import RECORD_FILE, Record, parse_record
from servekit.runtime.types import Json
from servekit.supervisor.checks import read_check


class _Request(Message):
    method: str
    path: str
    models: list[ModelStatus]


# An unpacked archive never changes, and its description does not once it has one.
_descriptions: dict[Path, Json | None] = {}


@cache
def _record(folder: Path) -> Record | None:
    with suppress(OSError, ValueError):  # built elsewhere, or damaged, which its worker explains
        return parse_record((folder / RECORD_FILE).read_bytes())
    return None


def _served(model: ModelStatus) -> ServedModel:
    if model.folder not in _descriptions and (check := read_check(model.folder)):
        _descriptions[model.folder] = check.description
    facts = model.name, model.version, model.is_default, model.state, model.batch_size
    return ServedModel(*facts, _record(model.folder), _descriptions.get(model.folder))


def main() -> None:
    for request in map(_Request.model_validate_json, sys.stdin.buffer):
        models = sorted(request.models, key=lambda each: each.name)
        served = [_served(each) for each in models if each.is_registered]
        document = answer(request.method, request.path, served)
        fields = {"status": document.status, "headers": document.headers}
        print(json.dumps(fields | {"body": document.body.decode()}), flush=True)


if __name__ == "__main__":
    main()
