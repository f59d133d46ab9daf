"""The shared engine's process. Its arguments are SOCKET SECONDS_TO_LOAD FOLDER PLACEMENT_JSON."""

import logging
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from servekit.runtime.engines import Placement
from servekit.runtime.engines.halving import is_gpu_fault
from servekit.runtime.loader import load_networks, read_record
from servekit.runtime.shared.channel import Channel, HostedNetwork, is_own_user
from servekit.runtime.shared.merging import Arrays, Merger
from servekit.runtime.types import Json

_LINGER_SECONDS = 0.5  # after a failed load, to tell the workers why
_MAX_TEXT = 4000


class Call(NamedTuple):
    channel: Channel
    network: str
    inputs: Arrays


class Host:
    """Serves the workers' calls. A stream is a thread that runs batches. Streams take turns to read
    the sockets, so an idle stream runs a new call at once, with no hand-over between threads.

    No socket is closed explicitly, since a new worker could get its descriptor while a stream is
    about to reply on it. A socket closes with its last reference.
    """

    def __init__(self) -> None:
        self._readable = select.epoll()
        self._channels: dict[int, Channel] = {}
        self._read_lock = threading.Lock()
        self._waiting: list[Call] = []
        self._mergers: dict[str, Merger] = {}
        self._greeting: Json = {}
        self._warnings: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("servekit").addHandler(QueueHandler(self._warnings))

    def accept_workers(self, listener: socket.socket) -> None:
        """Accept workers until the last one has left, even while the networks load or hang."""
        events, workers = select.poll(), dict[int, socket.socket]()
        events.register(listener, select.POLLIN)
        while ready := events.poll(None if workers else 0):
            for number, _ in ready:
                if number in workers:
                    events.unregister(workers.pop(number))
                    continue
                connection, _ = listener.accept()
                if is_own_user(connection):
                    workers[connection.fileno()] = connection
                    events.register(connection, select.POLLRDHUP)
                    self._channels[connection.fileno()] = Channel(connection)
                    self._readable.register(connection, select.EPOLLIN)
                else:
                    connection.close()

    def load_and_serve(self, folder: Path, placement: Placement) -> None:
        try:
            record = read_record(folder)
            networks = load_networks(folder, record, placement)
        except Exception as error:
            self._greeting = _error_header(error)
            threading.Timer(_LINGER_SECONDS, os._exit, [1]).start()
        else:
            self._mergers = {
                name: Merger(name, each._engine, record.networks[name].may_merge_calls)
                for name, each in networks.items()
            }
            hosted = {
                name: HostedNetwork(
                    description=str(n), cpu_variant=n._cpu_variant, takes_jpegs=n._takes_jpegs
                ).model_dump()
                for name, n in networks.items()
            }
            self._greeting = {"pid": os.getpid(), "networks": hosted}
            signal.alarm(0)
            # A GPU gains from one large batch, and a CPU from several small ones side by side.
            uses_cpu = any(each._cpu_variant for each in networks.values())
            for _ in range(placement.streams - 1 if uses_cpu else 0):
                _start_critical_thread(self._run_stream)
        self._run_stream()

    def _run_stream(self) -> None:
        while True:
            self._run(self._next_batch())

    def _run(self, calls: list[Call]) -> None:
        start = time.perf_counter()
        outcomes = self._mergers[calls[0].network].run([call.inputs for call in calls])
        # Only workers can report metrics, so one of them is told the batch's time.
        unreported = {"busy_seconds": time.perf_counter() - start}
        for call, outcome in zip(calls, outcomes, strict=True):
            if not isinstance(outcome, Exception):
                self._reply(call.channel, {"merged": len(calls)} | unreported, outcome)
                unreported = {}
            elif is_gpu_fault(outcome) and not isinstance(outcome, MemoryError):
                raise outcome  # the CUDA context may be broken, so restart the process
            else:
                self._reply(call.channel, _error_header(outcome))

    def _next_batch(self) -> list[Call]:
        """Take the oldest waiting call, and every waiting call that can be merged with it."""
        with self._read_lock:
            self._read(block=not self._waiting)
            while not self._waiting:
                self._read(block=True)
            first, *others = self._waiting
            batch, self._waiting = [first], []
            key = self._batch_key(first) if others else None
            for call in others:
                can_merge = key is not None and self._batch_key(call) == key
                (batch if can_merge else self._waiting).append(call)
            return batch

    def _batch_key(self, call: Call) -> Hashable | None:
        return self._mergers[call.network].batch_key(call.inputs)

    def _read(self, block: bool) -> None:
        for number, _ in self._readable.poll(None if block else 0):
            channel = self._channels[number]
            try:
                header, inputs = channel.receive()
            except OSError:
                self._readable.unregister(number)
                _hang_up(self._channels.pop(number))
                continue
            if "network" in header:
                self._waiting.append(Call(channel, header["network"], inputs))
            else:
                self._reply(channel, self._greeting)

    def _reply(self, channel: Channel, header: Json, outputs: Arrays | None = None) -> None:
        if not self._warnings.empty():  # only workers can write to the server's log
            header = header | {"warning": self._take_warnings()}
        try:
            try:
                channel.send(header, outputs or [])
            except (MemoryError, TypeError) as error:
                channel.send(_error_header(error))
        except OSError:
            _hang_up(channel)

    def _take_warnings(self) -> str:
        lines = []
        with suppress(Empty):
            while True:
                lines.append(self._warnings.get_nowait().getMessage())
        return "\n".join(lines)[:_MAX_TEXT]


def _hang_up(channel: Channel) -> None:
    with suppress(OSError):
        channel.connection.shutdown(socket.SHUT_RDWR)


def _error_header(error: Exception) -> Json:
    text = "".join(traceback.format_exception(error)).strip()[-_MAX_TEXT:]
    return {"error": text, "is_memory_error": isinstance(error, MemoryError)}


def _start_critical_thread(work: Callable[[], None]) -> None:
    """Exit the process if this thread ends. A lost stream would hang the workers' calls, but they
    restart a dead engine."""

    def run() -> None:
        try:
            work()
        finally:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


if __name__ == "__main__":
    host, (_, number, seconds, folder, placement) = Host(), sys.argv
    signal.alarm(int(seconds))  # ends a load that hangs
    _start_critical_thread(
        lambda: host.load_and_serve(Path(folder), Placement.model_validate_json(placement))
    )
    host.accept_workers(socket.socket(fileno=int(number)))
    os._exit(0)  # the streams may be inside a library that would crash in a normal exit
