"""The route, the headers and the reply's layout for each protocol that a target can speak."""

import json
from contextlib import suppress

from servekit.bench.load.plan import Protocol, Target
from servekit.runtime.protocols.v2.reading import LENGTH_HEADER

_LENGTH_BYTES = 4


def route(target: Target) -> str:
    if target.protocol == "triton":
        return f"/v2/models/{target.model}/infer"
    return f"/predictions/{target.model}"


def headers(target: Target) -> dict[str, str]:
    """Only a JSON reply can be checked, and a model may be asked for a PDF."""
    return {LENGTH_HEADER: "0"} if target.protocol == "triton" else {"Accept": "application/json"}


def result_in(protocol: Protocol, body: bytes) -> bytes:
    """A Triton reply is a JSON header, then the first output's length, then that output."""
    if protocol == "triton":
        with suppress(ValueError):
            start = json.JSONDecoder().raw_decode(body.decode("latin-1"))[1] + _LENGTH_BYTES
            length = int.from_bytes(body[start - _LENGTH_BYTES : start], "little")
            return body[start : start + length] or body
    return body
