"""Finds which wire protocol a client used, and parses its message into a Request."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence

from servekit.runtime import memory
from servekit.runtime.errors import BadRequest, RequestError, attempt
from servekit.runtime.handlers.base import Handler
from servekit.runtime.handlers.tensor import TensorHandler
from servekit.runtime.json_limits import MAX_VALUES, count_values
from servekit.runtime.protocols import plain
from servekit.runtime.protocols.base64_files import is_file
from servekit.runtime.protocols.json_bodies import FILE_FIELDS
from servekit.runtime.protocols.plain import Part
from servekit.runtime.protocols.replies import KServeEncoder
from servekit.runtime.protocols.v2.adapters import FileAdapter, TensorAdapter
from servekit.runtime.protocols.v2.reading import EXAMPLE_BODY, LENGTH_HEADER, read_inference
from servekit.runtime.record import Limits, Record
from servekit.runtime.request import Request

_PLAIN_KEYS = {"image", "images", "instances"}  # JSON with one of these is not v2
_PLAIN_KEY = re.compile(rb'"(?:images?|instances)"\s*:')
_MOST_INFLATION = 1032  # that deflate can reach
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_JSON_COPIES = 4  # as text, as parsed strings or numbers, and decoded


class RequestParser:
    def __init__(self, handler: Handler, record: Record) -> None:
        self._limits = record.limits
        self._option_names = handler.Options.model_fields
        self.takes_tensors = isinstance(handler, TensorHandler)
        self._v2 = TensorAdapter(record) if self.takes_tensors else FileAdapter(handler, record)
        self.signature = self._v2.signature

    def parse(self, parts: Sequence[Part], headers: Mapping[str, str]) -> Request:
        """`headers` has lower-case names. A malformed message gives a Request with an `error`.

        TorchServe does not give workers the URL, so the message itself must show its protocol.
        """
        inflated = attempt(decompress, parts, headers, self._limits)
        if isinstance(inflated, RequestError):
            return refuse_unparsed(inflated)
        # Over gRPC the body has a name such as `data`.
        body = next((part.value for part in inflated if part.name in FILE_FIELDS), b"")
        cost = _JSON_COPIES * sum(len(e.value) for e in inflated if not is_file(e.value))
        if LENGTH_HEADER.lower() not in headers and (need := attempt(memory.require, cost)):
            return refuse_unparsed(need)
        if self.takes_tensors or LENGTH_HEADER.lower() in headers or _is_v2_json(body):
            request = attempt(self._parse_v2, body, inflated, headers)
            return refuse_unparsed(request) if isinstance(request, RequestError) else request
        request = attempt(plain.parse_request, inflated, headers, self._option_names, self._limits)
        return Request(error=request) if isinstance(request, RequestError) else request

    def _parse_v2(self, body: bytes, parts: Sequence[Part], headers: Mapping[str, str]) -> Request:
        json_length = headers.get(LENGTH_HEADER.lower())
        if not body:
            plain.check_not_a_form(headers)
        if json_length is None and is_file(body):
            raise BadRequest(f"This model takes tensors, and no files. Send {EXAMPLE_BODY}.")
        plain.check_size(len(body), self._limits)
        inference = read_inference(body, json_length, self.signature, self.takes_tensors)
        options = plain.header_options(headers, self._option_names) | {
            part.name: part.value.decode(errors="replace")
            for part in parts
            if part.name not in (*FILE_FIELDS, plain.MODEL_FIELD)
        }
        return self._v2.to_request(inference, options)


def refuse_unparsed(error: RequestError) -> Request:
    """Return a refused request whose reply the clients of every protocol can read."""
    return Request(encoder=KServeEncoder(), error=error)


def decompress(parts: Sequence[Part], headers: Mapping[str, str], limits: Limits) -> Sequence[Part]:
    if headers.get("content-encoding", "").strip().lower() not in ("gzip", "deflate"):
        return parts
    return [p._replace(value=_inflate(p.value, limits)) if p.name == "body" else p for p in parts]


def _inflate(body: bytes, limits: Limits) -> bytes:
    inflater, max_bytes = zlib.decompressobj(_GZIP_OR_ZLIB), int(limits.request_mib * 2**20)
    memory.require(2 * min(max_bytes, _MOST_INFLATION * len(body)))
    try:
        inflated = inflater.decompress(body, max_bytes + 1)
    except zlib.error:
        inflated = b""
    plain.check_size(len(inflated), limits)
    if not inflater.eof:
        raise BadRequest("The body is not whole gzip or deflate data, as Content-Encoding says.")
    return inflated


def _is_v2_json(body: bytes) -> bool:
    if not (plain.is_json(body) and (b'"inputs"' in body or b'"outputs"' in body)):
        return False
    # The search saves most requests a second parse. Either protocol refuses too many values.
    if not _PLAIN_KEY.search(body) or count_values(body) > MAX_VALUES:
        return True
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return True
    return not (isinstance(fields, dict) and fields.keys() & _PLAIN_KEYS)
