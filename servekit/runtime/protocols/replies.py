"""Encodes a request's results as a plain JSON reply or as a KServe v1 reply."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.file_reply import FileReply


class Reply(NamedTuple):
    body: bytes  # JSON, which binary tensors may follow
    error: RequestError | None = None
    json_length: int | None = None  # set only if binary tensors follow
    images: int = 0  # how many files were answered
    failures: tuple[RequestError, ...] = ()  # the errors of single files in a list of results
    file: FileReply | None = None  # set if the body is this file, and not JSON
    results: Sequence[Any] = ()  # that the body was made from


class ReplyEncoder:
    """Replies with one file's result. Subclasses write the other reply forms."""

    @property
    def is_binary(self) -> bool:
        """Whether the client asked for anything but JSON."""
        return False

    def encode(self, outcomes: Sequence[Any | RequestError]) -> Reply:
        """`outcomes` has a result or an error for each item of the request. Never raises."""
        return _encode_one(outcomes[0])

    def encode_error(self, error: RequestError) -> Reply:
        return Reply(to_json(error.as_json()), error)


class FileEncoder(ReplyEncoder):
    """Replies with the file in a result that has one."""

    def encode(self, outcomes: Sequence[Any | RequestError]) -> Reply:
        file = FileReply.within(outcomes[0])
        return Reply(file.data, images=1, file=file) if file else super().encode(outcomes)


class ListEncoder(ReplyEncoder):
    """Replies with {"results": [...]}, where a bad file's error takes the place of its result."""

    def encode(self, outcomes: Sequence[Any | RequestError]) -> Reply:
        return _join(b"results", [_encode_one(each) for each in outcomes])


class KServeEncoder(ReplyEncoder):
    """The error replies of KServe's v1 and v2 protocols, whose clients read the key "error"."""

    def encode_error(self, error: RequestError, prefix: str = "") -> Reply:
        return Reply(to_json(error.as_json() | {"error": f"{prefix}{error}"}), error)

    def encode_first_error(self, outcomes: Sequence[object]) -> Reply | None:
        """These replies have no room for one image's error, so a bad image fails its request."""
        for number, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, RequestError):
                prefix = f"Image {number} of {len(outcomes)}: " if len(outcomes) > 1 else ""
                return self.encode_error(outcome, prefix)
        return None


class V1Encoder(KServeEncoder):
    """Replies to {"instances": [...]} with {"predictions": [...]}."""

    def encode(self, outcomes: Sequence[Any | RequestError]) -> Reply:
        replies = [_encode_one(each) for each in outcomes]
        failure = self.encode_first_error([each.error for each in replies])
        return failure or _join(b"predictions", replies)


def to_json(value: object) -> bytes:
    # ASCII only: a lone surrogate in a client's text can't be written as UTF-8.
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=_as_json).encode()


def _as_json(value: object) -> Any:
    if isinstance(value, FileReply):
        return value.as_json()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A handler's result can't hold a {type(value).__name__}: it is sent as JSON.")


def _encode_one(outcome: object) -> Reply:
    body = outcome if isinstance(outcome, RequestError) else attempt(to_json, outcome)
    if isinstance(body, RequestError):
        return ReplyEncoder().encode_error(body)
    return Reply(body, images=1)


def _join(key: bytes, replies: Sequence[Reply]) -> Reply:
    return Reply(
        b'{"%b":[%b]}' % (key, b",".join(each.body for each in replies)),
        images=sum(each.images for each in replies),
        failures=tuple(each.error for each in replies if each.error),
    )
