"""Answers inputs without a server, the same way in process, in a batch and on a stream."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from servekit.runtime.clock import Clock
from servekit.runtime.errors import BadRequest, RequestError, attempt
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.protocols.plain import check_size
from servekit.runtime.protocols.replies import Reply, ReplyEncoder, to_json
from servekit.runtime.record import Limits
from servekit.runtime.request import Request


class Item(NamedTuple):
    data: bytes  # a file, or for a tensor model a v2 request
    options: Mapping[str, object]
    is_limited: bool = True  # whether limits.request_mib applies
    encoder: ReplyEncoder = ReplyEncoder()
    video: Path | None = None  # of any length, in place of `data`


class Answer(NamedTuple):
    json: bytes
    is_error: bool = False
    version: str = ""  # of the model, where a server may have several

    @classmethod
    def of(cls, reply: Reply) -> "Answer":
        return cls(reply.body, reply.error is not None)

    @classmethod
    def failure(cls, error: RequestError) -> "Answer":
        return cls(to_json(error.as_json()), is_error=True)

    @property
    def key(self) -> str:
        return "error" if self.is_error else "result"


class ModelCrashed(RequestError):
    """The input crashed or hung the process that runs the model."""

    status = 500


def answer_items(pipeline: Pipeline, items: Sequence[Item]) -> list[Reply]:
    return next(filter(None, answer_in_turns(pipeline, items)), [])


def answer_in_turns(pipeline: Pipeline, items: Sequence[Item]) -> Iterator[list[Reply] | None]:
    """Yield None as a clip makes progress, and last the replies."""
    return pipeline.run_in_turns([_as_request(pipeline, item) for item in items], Clock())


def read_within(path: Path, limits: Limits) -> bytes:
    check_size(path.stat().st_size, limits)
    return path.read_bytes()


def _as_request(pipeline: Pipeline, item: Item) -> Request:
    if not pipeline.parser.takes_tensors:
        size = len(item.data) if item.is_limited else 0
        too_large = attempt(check_size, size, pipeline.record.limits)
        return Request([item.video or item.data], dict(item.options), item.encoder, error=too_large)
    if item.video:
        return Request(error=BadRequest("This model takes tensors, and no videos."))
    request = pipeline.read_body(item.data)
    if request.encoder.is_binary:
        return Request(error=BadRequest("Only the server gives binary outputs. Ask for JSON."))
    return request
