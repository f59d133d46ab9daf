"""Runs a batch of requests through a handler. One request's failure never affects another."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from servekit.runtime.clock import Clock
from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.frames.reading import ClipReading, opener_for
from servekit.runtime.handlers.base import Handler, Job
from servekit.runtime.handlers.extending import with_previews
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.handlers.options_schema import options_schema
from servekit.runtime.memory import NeedsMemory
from servekit.runtime.protocols.parser import RequestParser
from servekit.runtime.protocols.plain import Part
from servekit.runtime.protocols.replies import Reply
from servekit.runtime.record import Record
from servekit.runtime.request import Request
from servekit.runtime.types import Json


class Pipeline:
    def __init__(self, handler: Handler, record: Record) -> None:
        self.handler = handler
        self.record = record
        self.parser = RequestParser(handler, record)
        self.signature = self.parser.signature

    def read_body(self, body: bytes) -> Request:
        """Parse a request that has a body and no headers."""
        return self.parser.parse([Part("body", body)], {})

    def run(self, requests: Sequence[Request], clock: Clock) -> list[Reply]:
        """Return one reply for each request, in order."""
        return next(filter(None, self.run_in_turns(requests, clock)), [])

    def run_in_turns(
        self, requests: Sequence[Request], clock: Clock
    ) -> Iterator[list[Reply] | None]:
        """Yield None wherever a clip may pause for other work, and last the replies."""
        jobs_by_request = [
            request.error or attempt(self._jobs, request, number)
            for number, request in enumerate(requests)
        ]
        accepted = [job for jobs in jobs_by_request if isinstance(jobs, list) for job in jobs]
        results = iter(
            (yield from self._answer([j for j in accepted if isinstance(j, Job)], clock))
        )
        replies = []
        for request, jobs in zip(requests, jobs_by_request, strict=True):
            if isinstance(jobs, RequestError):
                replies.append(request.encoder.encode_error(jobs))
                continue
            outcomes = [next(results) if isinstance(job, Job) else job for job in jobs]
            if needs := [each for each in outcomes if isinstance(each, NeedsMemory)]:
                replies.append(Reply(b"", max(needs, key=lambda each: each.needed)))
                continue
            with clock.stage("postprocess"):
                reply = request.encoder.encode(outcomes)
            answered = [each for each in outcomes if not isinstance(each, RequestError)]
            replies.append(reply if reply.error else reply._replace(results=answered))
        yield replies

    def _answer(self, jobs: list[Job], clock: Clock) -> Generator[None, None, list[Any]]:
        with clock.stage("decode"):
            openers = [opener_for(self.handler, job) for job in jobs]
        outcomes: dict[int, Any] = {}
        for index, (job, opener) in enumerate(zip(jobs, openers, strict=True)):
            if opener:
                outcomes[index] = yield from ClipReading(self.handler, job, opener, clock).run()
        stills = [index for index, opener in enumerate(openers) if not opener]
        results = self.handler._answer([jobs[index] for index in stills], clock)
        for index, result in zip(stills, results, strict=True):
            outcomes[index] = attempt(with_previews, self.handler, jobs[index], result, clock)
        return [outcomes[index] for index in range(len(jobs))]

    def warm_up(self, example: bytes, count: int | None = None) -> None:
        """Answer a batch of examples, or else one alone and then a full batch. Raises any error."""
        self.handler._warm_up()
        for size in [count] if count else [1, self.record.batch_size]:
            for reply in self.run([self.read_body(example)] * size, Clock()):
                if reply.error:
                    raise reply.error.__cause__ or reply.error

    def describe(self) -> Json:
        networks = self.handler.networks
        options = options_schema(self.handler.Options, self.record.options)
        return {
            "archive": self.record.model_dump(),
            "running": {name: str(network) for name, network in networks.items()},
            "shared_engine": any(network.is_shared for network in networks.values()),
            "options": {} if self.parser.takes_tensors else options,
            **self.signature.public(),
        }

    def _jobs(self, request: Request, number: int) -> list[Job | RequestError]:
        options = parse_options(self.handler.Options, self.record.options | request.options)
        return [
            item if isinstance(item, RequestError) else Job(item, options, number)
            for item in request.items
        ]
