"""A consumer's own Prometheus metrics."""

from enum import StrEnum, auto

from prometheus_client import CollectorRegistry, Counter, Gauge, Info, start_http_server

from servekit.common.errors import UserError
from servekit.offline.stream.interfaces import Backlog, Streams


class Outcome(StrEnum):
    RESULT = auto()
    ERROR = auto()
    DEAD = auto()  # an error whose message also went to the dead letters


class RetryCause(StrEnum):
    BROKER = auto()
    MODEL = auto()
    CRASH = auto()
    STORE = auto()


class Metrics:
    def __init__(self, streams: Streams) -> None:
        self._registry = CollectorRegistry()
        about = Info("servekit_stream", "What the consumer reads.", registry=self._registry)
        about.info({"model_name": streams.model, "input": streams.input, "group": streams.group})
        self._messages = self._counter("messages", "Messages answered.", "outcome", Outcome)
        self.retries = self._counter("retries", "Retries.", "cause", RetryCause)
        self._lag = self._gauge("lag_messages", "Not yet read by the group.")
        self._pending = self._gauge("pending_messages", "Read by the group, and not answered.")
        self._held = self._gauge("held_messages", "Read by this consumer, and not answered.")

    def serve(self, host: str, port: int) -> None:
        try:
            start_http_server(port, host, self._registry)
        except OSError as error:
            raise UserError(
                f"Can't serve metrics on {host}:{port}: {error.strerror}. Choose another port."
            ) from None

    def count(self, outcome: Outcome) -> None:
        self._messages.labels(outcome).inc()

    def set_backlog(self, backlog: Backlog, held: int) -> None:
        self._lag.set(backlog.unread)
        self._pending.set(backlog.unfinished)
        self._held.set(held)

    def total(self, outcome: Outcome) -> int:
        name = "servekit_stream_messages_total"
        return int(self._registry.get_sample_value(name, {"outcome": outcome}) or 0)

    def _counter(self, name: str, meaning: str, label: str, values: type[StrEnum]) -> Counter:
        counter = Counter(f"servekit_stream_{name}", meaning, [label], registry=self._registry)
        for value in values:  # so that Prometheus sees each series at zero
            counter.labels(value)
        return counter

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"servekit_stream_{name}", meaning, registry=self._registry)
