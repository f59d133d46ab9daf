"""The HTTP reply of a descriptive route."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Document:
    status: int
    body: bytes
    headers: dict[str, str]


def json_document(value: object, status: int = 200, **headers: str) -> Document:
    body = json.dumps(value, separators=(",", ":")).encode()
    return Document(status, body, {"Content-Type": "application/json", **headers})


def error_document(status: int, kind: str, message: str, **headers: str) -> Document:
    """Return the usual error, with its message repeated under the key that v2 clients read."""
    error = {"code": status, "type": kind, "message": message, "error": message}
    return json_document(error, status, **headers)
