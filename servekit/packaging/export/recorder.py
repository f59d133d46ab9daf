"""Running the handler to learn what it really feeds its networks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from servekit.runtime.clock import Clock
from servekit.runtime.engines import Engine, open_engine
from servekit.runtime.engines.network import Network
from servekit.runtime.errors import RequestError
from servekit.runtime.loader import assemble
from servekit.runtime.protocols.replies import Reply
from servekit.runtime.record import NETWORKS_DIR, Record
from servekit.runtime.request import Request
from servekit.runtime.types import NDArray

Call = tuple[tuple[NDArray, ...], NDArray]  # the inputs, and the first output


class _RecordingEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.calls: list[Call] = []
        self.first_output: NDArray | None = None  # if set, it replaces the engine's first output

    def run(self, *inputs: NDArray) -> list[NDArray]:
        outputs = self.engine.run(*inputs)
        if self.first_output is not None:
            outputs[0] = self.first_output
        self.calls.append((inputs, outputs[0]))
        return outputs


class Recorder:
    """Runs the staged handler on the reference engines, and records each network's calls."""

    def __init__(self, stage: Path, record: Record, opened: Mapping[str, Engine]) -> None:
        """`opened` holds the reference engines that are open already, since opening is slow."""
        self.engines = {
            name: _RecordingEngine(
                opened.get(name)
                or open_engine(stage / NETWORKS_DIR / name, each, each.reference, threads=1)
            )
            for name, each in record.networks.items()
        }
        networks = {
            name: Network(name, partial(self.engines.__getitem__, name), each, "reference")
            for name, each in record.networks.items()
        }
        self._pipeline = assemble(stage, record, networks)
        self.handler = self._pipeline.handler

    @contextmanager
    def using(self, engines: Mapping[str, Engine]) -> Iterator[None]:
        """Run some networks on other engines."""
        references = {name: self.engines[name].engine for name in engines}
        for name, engine in engines.items():
            self.engines[name].engine = engine
        try:
            yield
        finally:
            for name, engine in references.items():
                self.engines[name].engine = engine

    def first_call(self, network: str, data: bytes) -> Call | RequestError | None:
        """The network's first call for this file. None if the handler answers without it."""
        reply = self.reply(data)
        if reply.error and reply.error.__cause__:
            raise reply.error.__cause__
        return reply.error or next(iter(self.engines[network].calls), None)

    def reply(self, data: bytes, options: Mapping[str, object] | None = None) -> Reply:
        return self.replies([data], options)[0]

    def replies(self, files: Sequence[bytes], options: Mapping[str, object] | None) -> list[Reply]:
        """Answer the files as one batch of requests."""
        for engine in self.engines.values():
            engine.calls.clear()
        requests = [
            Request([data], dict(options)) if options else self._pipeline.read_body(data)
            for data in files
        ]
        return self._pipeline.run(requests, Clock())
