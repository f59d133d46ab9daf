"""Parsing a message's fields into a model's input."""

import json

from servekit.common.answering import Answer, Item
from servekit.offline.stream.interfaces import Message
from servekit.runtime.errors import BadRequest
from servekit.runtime.json_limits import check_values, count_values
from servekit.runtime.messages import quote
from servekit.runtime.protocols.replies import to_json

_NOT_OPTIONS = (b"image", b"id", b"options", b"meta", b"error")  # a resent dead letter has `error`


def source_of(message: Message) -> bytes | None:
    """Beside an image, `source` is one of the model's options."""
    return None if message.fields.get(b"image") else message.fields.get(b"source")


def read_item(message: Message, fetched: bytes | None = None) -> Item:
    """`fetched` is the file that the message names."""
    if message.error:
        raise message.error
    fields = message.fields
    if fetched is None and not fields.get(b"image"):
        names = [name.decode(errors="replace") for name in fields]
        raise BadRequest(
            f"Put a file's bytes in the field `image`, or its STORE:FILE in `source`. The message "
            f"has {quote(names)}."
        )
    written = fields.get(b"options") or b"{}"
    check_values(count_values(written), "The field `options`")
    try:
        options = json.loads(written)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise BadRequest('The field `options` must be a JSON object, such as {"top_k": 3}.')
    return Item(fields[b"image"] if fetched is None else fetched, options | _loose_options(message))


def with_advice(answer: Answer, message: Message) -> Answer:
    """A field that a user meant to pass through is refused as an unknown option."""
    if not (answer.is_error and _loose_options(message)):
        return answer
    error = json.loads(answer.json)
    if error.get("type") != BadRequest.__name__:
        return answer
    advice = "A message's further fields are options, so put your own data in `meta`."
    return answer._replace(json=to_json(error | {"message": f"{error.get('message')} {advice}"}))


def _loose_options(message: Message) -> dict[str, object]:
    known = (*_NOT_OPTIONS, b"source") if source_of(message) else _NOT_OPTIONS
    return {
        name.decode(errors="replace"): value.decode(errors="replace")
        for name, value in message.fields.items()
        if name not in known
    }
