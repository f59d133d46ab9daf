"""Requests in, replies out: each request gets its own, whatever the others do."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from servekit.runtime.clock import Clock
from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.handler import Handler, Job
from servekit.runtime.options import parse_options
from servekit.runtime.record import Record
from servekit.runtime.request import Request
from servekit.runtime.types import Json


class Reply(NamedTuple):
    body: bytes  # JSON
    error: RequestError | None = None

    @classmethod
    def failure(cls, error: RequestError) -> "Reply":
        return cls(to_json(error.as_json()), error)


class Pipeline:
    def __init__(self, handler: Handler, record: Record) -> None:
        self.handler = handler
        self.record = record

    def run(self, requests: Sequence[Request | RequestError], clock: Clock) -> list[Reply]:
        accepted = [
            each if isinstance(each, RequestError) else attempt(self._jobs_of, each, number)
            for number, each in enumerate(requests)
        ]
        jobs = [
            job
            for each in accepted
            if not isinstance(each, RequestError)
            for job in each
            if isinstance(job, Job)
        ]
        outcomes = iter(self.handler._answer(jobs, clock))

        replies = []
        for request, each in zip(requests, accepted, strict=True):
            if isinstance(each, RequestError):
                replies.append(Reply.failure(each))
                continue
            items = [_encode(next(outcomes) if isinstance(job, Job) else job) for job in each]
            if isinstance(request, Request) and request.wants_list:
                replies.append(Reply(b'{"results":[%b]}' % b",".join(i.body for i in items)))
            else:
                replies.append(items[0])
        return replies

    def warm_up(self, example: bytes) -> None:
        """Answer the example alone and in a full batch, raising whatever goes wrong."""
        for count in (1, self.record.batch_size):
            for reply in self.run([Request([example])] * count, Clock()):
                if reply.error:
                    raise reply.error.__cause__ or reply.error

    def describe(self) -> Json:
        networks = {name: str(network) for name, network in self.handler.networks.items()}
        return {"archive": self.record.model_dump(), "running": networks}

    def _jobs_of(self, request: Request, number: int) -> list[Job | RequestError]:
        options = parse_options(self.handler.Options, self.record.options | request.options)
        return [
            file if isinstance(file, RequestError) else Job(file, options, number)
            for file in request.files
        ]


def to_json(value: object) -> bytes:
    # ASCII only: a lone surrogate in a client's text can't be written as UTF-8.
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=_plain).encode()


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A handler's result can't hold a {type(value).__name__}: JSON has none.")


def _encode(outcome: object) -> Reply:
    body = outcome if isinstance(outcome, RequestError) else attempt(to_json, outcome)
    return Reply.failure(body) if isinstance(body, RequestError) else Reply(body)
