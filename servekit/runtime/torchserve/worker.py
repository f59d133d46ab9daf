"""The entry point that TorchServe calls. Only a TorchServe worker imports this module."""

import logging
import os
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ts.protocol import otf_message_handler
from ts.service import Service

from servekit.runtime.clock import Clock
from servekit.runtime.cores import available_cores
from servekit.runtime.errors import TooLarge, attempt
from servekit.runtime.loader import read_record, threads_for
from servekit.runtime.protocols.parser import refuse_unparsed
from servekit.runtime.protocols.plain import Part
from servekit.runtime.protocols.replies import Reply, ReplyEncoder, to_json
from servekit.runtime.protocols.v2.reading import LENGTH_HEADER
from servekit.runtime.record import Record
from servekit.runtime.request import Request
from servekit.runtime.sizing import worker_count
from servekit.runtime.torchserve import metrics
from servekit.runtime.torchserve.batch_metrics import count_batch
from servekit.runtime.torchserve.startup import start_worker

log = logging.getLogger(__name__)

# TorchServe kills a worker that passes responseTimeout, or whose reply passes max_response_size.
_SHARE_OF_TIMEOUT = 0.75
_MAX_REPLY_BYTES = int(os.environ.get("SERVEKIT_MAX_RESPONSE_SIZE", 6_553_500))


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
        self._pipeline = start_worker(folder, record, workers, _usable_gpu(record, gpu), timeout)
        count_batch([], {}, ())  # so that Prometheus sees the counters at zero
        metrics.forget_counts()
        metrics.flush()
        for name, network in self._pipeline.handler.networks.items():
            log.info("Network %s: %s, threads: %d", name, network, self._threads)
        for warning in record.warnings:
            log.warning(warning)

    def handle(self, batch: list[Incoming], context: Any) -> list[bytes]:
        pipeline = self._pipeline
        clock = Clock(pipeline.record.response_timeout * _SHARE_OF_TIMEOUT)
        with clock.stage("decode"):
            requests = [self._parse(each, clock) for each in batch if not each.asks_for_description]
        pairs = zip(pipeline.run(requests, clock), requests, strict=True)
        answers = [_within_limit(reply, request.encoder) for reply, request in pairs]
        if answers:
            self._publish(answers, clock)
        in_order = iter(answers)
        replies = [self._describe() if e.asks_for_description else next(in_order) for e in batch]

        timing = f"batch;desc={len(batch)}, {clock.server_timing()}"
        for index, reply in enumerate(replies):
            if reply.error:
                context.set_response_status(reply.error.status, "", index)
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

    def _parse(self, incoming: Incoming, clock: Clock) -> Request:
        if out_of_time := attempt(clock.check):  # large JSON takes seconds to parse
            return refuse_unparsed(out_of_time)
        return self._pipeline.parser.parse(*incoming)

    def _publish(self, replies: list[Reply], clock: Clock) -> None:
        count_batch(replies, clock.seconds, self._pipeline.handler.networks)
        metrics.flush()

    def _describe(self) -> Reply:
        extra = {"threads": self._threads, "warnings": self._pipeline.record.warnings}
        return _within_limit(Reply(to_json(self._pipeline.describe() | extra)), ReplyEncoder())


def _within_limit(reply: Reply, encoder: ReplyEncoder) -> Reply:
    if len(reply.body) <= _MAX_REPLY_BYTES:
        return reply
    error = TooLarge(
        f"The reply would be {len(reply.body):,} bytes, and the limit is {_MAX_REPLY_BYTES:,}. Ask "
        "for less, or raise max_response_size in config.properties."
    )
    return encoder.encode_error(error)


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
