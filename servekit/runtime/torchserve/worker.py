"""The entry point that TorchServe calls. Only a TorchServe worker imports this module."""

import logging
import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ts.protocol import otf_message_handler
from ts.service import Service

from servekit.runtime import memory
from servekit.runtime.allocator import release_freed_memory
from servekit.runtime.clock import Clock
from servekit.runtime.cores import available_cores
from servekit.runtime.errors import TooLarge, attempt
from servekit.runtime.handlers.base import Handler
from servekit.runtime.loader import read_record, threads_for
from servekit.runtime.protocols.parser import refuse_unparsed
from servekit.runtime.protocols.plain import Part
from servekit.runtime.protocols.replies import Reply, to_json
from servekit.runtime.protocols.v2.reading import LENGTH_HEADER
from servekit.runtime.record import Record
from servekit.runtime.request import Request
from servekit.runtime.sizing import worker_count
from servekit.runtime.torchserve import metrics
from servekit.runtime.torchserve.answers import summary_of
from servekit.runtime.torchserve.batch_metrics import count_batch
from servekit.runtime.torchserve.startup import start_worker

log = logging.getLogger(__name__)

# TorchServe kills a worker that passes responseTimeout, or whose reply passes max_response_size.
_SHARE_OF_TIMEOUT = 0.75
_MAX_REPLY_BYTES = int(os.environ.get("SERVEKIT_MAX_RESPONSE_SIZE", 6_553_500))
_REPLY_COPIES = 7  # that the worker and the JVM hold at once, as a reply leaves
# The front writes the first of these headers, and reads the others. An allowance is BYTES,
# BYTES;reserved, or BYTES;resumed with no body for the request that this worker has paused.
_ALLOWANCE, _NEEDS, _PAUSED = "servekit-allowance", "servekit-needs", "servekit-paused"
_ANSWERS = "servekit-answers"
_RESUMED = "resumed"
_TURN_SECONDS = 0.1  # for which a clip runs before the requests that have arrived meanwhile


class Incoming(NamedTuple):
    parts: list[Part]
    headers: dict[str, str]

    @property
    def asks_for_description(self) -> bool:
        """True for the management API's ?customized=true."""
        return not self.parts and self.headers.get("describe") == "True"


class Worker:
    """Not a BaseHandler, which applies the first request's headers to its whole batch."""

    def initialize(self, context: Any) -> None:
        _adapt_torchserve()
        folder = Path(context.system_properties["model_dir"])
        record = read_record(folder)
        metrics.start(record.name, record.version)
        gpu = context.system_properties["gpu_id"]
        workers = _worker_count(record, gpu)
        self._threads = threads_for(record, workers)
        timeout = record.response_timeout * _SHARE_OF_TIMEOUT
        self._started = start_worker(folder, record, workers, _usable_gpu(record, gpu), timeout)
        self._pipeline = self._started.pipeline
        self._paused: list[tuple[Clock, Iterator[list[Reply] | None], float]] = []  # at most one
        count_batch([], {}, ())  # so that Prometheus sees the counters at zero
        metrics.forget_counts()
        metrics.flush()
        for name, network in self._pipeline.handler.networks.items():
            log.info("Network %s: %s, threads: %d", name, network, self._threads)
        for warning in record.warnings:
            log.warning(warning)

    def handle(self, batch: list[Incoming], context: Any) -> list[bytes]:
        from_front = batch[0].headers if "SERVEKIT_IDLE_CORES" in os.environ else {}
        allowance, _, mark = from_front.get(_ALLOWANCE, "inf").partition(";")
        if mark == _RESUMED:
            clock, turns, paused_at = self._paused.pop()
            clock.extend(time.monotonic() - paused_at)
        else:
            clock = Clock(self._pipeline.record.response_timeout * _SHARE_OF_TIMEOUT)
            turns = self._answer([each for each in batch if not each.asks_for_description], clock)
        turn_ends = time.monotonic() + (_TURN_SECONDS if mark else math.inf)
        with memory.allowing(float(allowance), is_reserved=bool(mark)):
            while (answers := next(turns)) is None and time.monotonic() < turn_ends:
                pass
        if answers is None:
            self._paused.append((clock, turns, time.monotonic()))
            context.set_response_header(0, _PAUSED, "true")
            return [b""]
        del turns
        if mark:
            release_freed_memory()  # before the reply, which ends the reservation
        if done := [each for each in answers if not isinstance(each.error, memory.NeedsMemory)]:
            self._publish(done, clock)
        in_order = iter(answers)
        replies = [self._describe() if e.asks_for_description else next(in_order) for e in batch]

        timing = f"batch;desc={len(batch)}, {clock.server_timing()}"
        task = self._pipeline.record.task
        for index, reply in enumerate(replies):
            if isinstance(need := reply.error, memory.NeedsMemory):
                context.set_response_header(index, _NEEDS, f"{need.needed},{need.wanted}")
            if reply.error:
                context.set_response_status(reply.error.status, "", index)
            if from_front and isinstance(said := attempt(summary_of, reply.results, task), str):
                context.set_response_header(index, _ANSWERS, said)
            if reply.file:
                context.set_response_content_type(index, reply.file.content_type)
                if reply.file.warning:
                    context.set_response_header(index, "X-Warning", reply.file.warning)
            elif reply.json_length is None:
                context.set_response_content_type(index, "application/json")
            else:
                context.set_response_content_type(index, "application/octet-stream")
                context.set_response_header(index, LENGTH_HEADER, str(reply.json_length))
            context.set_response_header(index, "Server-Timing", timing)
        return [reply.body for reply in replies]

    def _answer(self, batch: list[Incoming], clock: Clock) -> Iterator[list[Reply] | None]:
        """Yield None wherever a clip may pause, and last the replies."""
        working = self._started.working_bytes(len(batch))
        if len(batch) > 1 and working > memory.spare() / 2:
            yield [next(filter(None, self._answer([each], clock)))[0] for each in batch]
            return
        with memory.holding(working), clock.stage("decode"):
            requests = [self._parse(each, clock) for each in batch]
        turns, replies = self._pipeline.run_in_turns(requests, clock), None
        while True:
            with memory.holding(working):
                if (replies := next(turns)) is not None:
                    break
            yield None
        if not any(reply.error for reply in replies):
            self._started.largest_batch = max(self._started.largest_batch, len(batch))
        yield [_within_limit(*each) for each in zip(replies, requests, strict=True)]

    def _parse(self, incoming: Incoming, clock: Clock) -> Request:
        if refusal := attempt(clock.check) or attempt(memory.require, 0):
            return refuse_unparsed(refusal)
        return self._pipeline.parser.parse(*incoming)

    def _publish(self, replies: list[Reply], clock: Clock) -> None:
        count_batch(replies, clock.seconds, self._pipeline.handler.networks)
        metrics.flush()

    def _describe(self) -> Reply:
        extra = {
            "threads": self._threads,
            "warnings": self._pipeline.record.warnings,
            "may_share_process": _may_share_process(self._pipeline.handler),
        }
        return _within_limit(Reply(to_json(self._pipeline.describe() | extra)), Request())


def _may_share_process(handler: Handler) -> bool:
    """Whether the model can run as a thread. torch can't, as its settings are process-wide."""
    are_local = all(network._may_be_copied for network in handler.networks.values())
    handler_allows = bool(vars(type(handler)).get("may_share_process"))
    return handler_allows and are_local and "torch" not in sys.modules


def _within_limit(reply: Reply, request: Request) -> Reply:
    if len(reply.body) <= _MAX_REPLY_BYTES:
        need = attempt(memory.require, _REPLY_COPIES * len(reply.body))
        return Reply(b"", need) if need else reply
    error = TooLarge(
        f"The reply would be {len(reply.body):,} bytes, and the limit is {_MAX_REPLY_BYTES:,}. Ask "
        "for less, or raise max_response_size in config.properties."
    )
    return request.encoder.encode_error(error)


def _worker_count(record: Record, gpu: int | None) -> int:
    """TorchServe doesn't tell a worker how many workers there are, so apply the server's rule."""
    server_default = os.environ.get("SERVEKIT_DEFAULT_WORKERS")
    if server_default is None and record.workers == "auto":  # plain TorchServe
        return worker_count(None, available_cores(), 0 if gpu is None else _cuda().device_count())
    gpus = 0 if gpu is None or record.device == "cpu" else _cuda().device_count()
    return worker_count(record, available_cores(), gpus, int(server_default or 0))


def _usable_gpu(record: Record, gpu: int | None) -> int | None:
    if gpu is None or record.device == "cpu":
        return None
    if _cuda().is_available():
        return gpu
    log.warning("TorchServe found a GPU, but torch can't use it. Check torch and the driver.")
    return None


def _cuda() -> Any:
    import torch  # 300 MiB, which a worker with no GPU never pays

    return torch.cuda


@cache
def _adapt_torchserve() -> None:
    """Patch TorchServe in this worker process, so that the changes hold under any server config."""
    # Bodies stay bytes, whatever their declared type.
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
    logging.getLogger().addFilter(lambda line: not str(line.msg).startswith("Backend received"))

    otf_message_handler._retrieve_buffer = _receive

    # TorchServe folds a form into a dict, which keeps only the last file of each field name.
    fold = Service.retrieve_data_for_inference

    def keep_every_part(batch: list[dict[str, Any]]) -> tuple[Any, list[Incoming], Any]:
        processors, _, ids = fold(batch)
        return processors, [_incoming(request) for request in batch], ids

    Service.retrieve_data_for_inference = staticmethod(keep_every_part)


def _receive(connection: socket.socket, length: int) -> bytes:
    """Read a field in one call. TorchServe gathers it in pieces, and so copies it twice more."""
    data = b""
    while len(data) < length:
        if not (piece := connection.recv(length - len(data), socket.MSG_WAITALL)):
            sys.exit(0)  # the server has ended
        data += piece
    return data


def _incoming(request: dict[str, Any]) -> Incoming:
    return Incoming(
        [Part(p["name"], bytes(p["value"]), p["contentType"]) for p in request["parameters"]],
        {h["name"].decode().lower(): h["value"].decode() for h in request["headers"]},
    )
