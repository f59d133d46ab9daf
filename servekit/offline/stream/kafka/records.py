"""Reads a Kafka record's value as a message's fields, and writes the value of its result."""

import json
import re
from collections.abc import Iterator

from servekit.common.answering import Answer
from servekit.runtime.errors import BadRequest
from servekit.runtime.json_limits import check_values, count_values
from servekit.runtime.protocols.base64_files import as_text, from_base64, is_file
from servekit.runtime.protocols.replies import to_json

Fields = dict[bytes, bytes]

_SEPARATOR = re.compile(r"[\s,:]*")
_KEPT_AS_JSON = ("id", "meta", "options")


def read_fields(value: bytes | None, fields: Fields) -> None:
    """Fills `fields`, so that `id` and `meta` are there even if a BadRequest follows."""
    if not value:
        raise BadRequest("The record has no value. Send a file's bytes, or JSON with `source`.")
    if is_file(value) or not as_text(value[:256]).lstrip().startswith("{"):
        fields[b"image"] = value
        return
    if b'"inputs"' not in value:  # a tensor model's request, which its parser limits
        check_values(count_values(value), "The record")
    try:
        members = list(_members(as_text(value).strip()))
    except (ValueError, RecursionError):
        raise BadRequest("The record's value starts with {, and is not valid JSON.") from None
    is_tensors = any(name == "inputs" for name, _, _ in members)
    for name, parsed, written in sorted(members, key=lambda each: each[0] == "image"):
        key = name.encode(errors="replace")
        if parsed is None or (is_tensors and name not in ("id", "meta")):
            continue
        if name == "image":
            fields[key] = from_base64(parsed)
        else:
            is_text = isinstance(parsed, str) and name not in _KEPT_AS_JSON
            fields[key] = (str(parsed) if is_text else written).encode(errors="replace")
    if is_tensors:
        fields[b"image"] = value


def _members(text: str) -> Iterator[tuple[str, object, str]]:
    """An object's names and values. Each also comes as it was written, with all its digits."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    decoder, place = json.JSONDecoder(parse_constant=refuse), 1
    decoder.decode(text)

    def take() -> tuple[object, str]:
        nonlocal place
        start = _SEPARATOR.match(text, place).end()  # type: ignore[union-attr]
        parsed, place = decoder.raw_decode(text, start)
        return parsed, text[start:place]

    while _SEPARATOR.fullmatch(text, place, len(text) - 1) is None:
        yield str(take()[0]), *take()


def result_value(fields: Fields, model: str, answer: Answer) -> bytes:
    parts = {
        "id": fields[b"id"],
        "model": to_json(model),
        "version": to_json(answer.version),
        "meta": fields.get(b"meta", b"null"),
        answer.key: answer.json,
    }
    return b"{%b}" % b",".join(b'"%b":%b' % (name.encode(), each) for name, each in parts.items())
