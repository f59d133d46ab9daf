"""Metrics for TorchServe's Prometheus endpoint. Outside a TorchServe worker they do nothing."""

import math
import re
import socket
import sys
from collections.abc import Sequence
from typing import ClassVar

from servekit.runtime.worker_local import WorkerLocal

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_RESERVED_LABELS = ("model_name", "model_version", "Hostname", "le")
# TorchServe splits or ends a metric's line at some of the characters that this matches.
_UNSAFE = re.compile(r"[^\w ./@+=-]")
_MAX_LABEL_LENGTH = 100

Series = tuple["Metric", tuple[str, ...]]


class Metric:
    _kind: ClassVar[str]

    def __init__(self, name: str, labels: Sequence[str] = ()) -> None:
        self._name = name
        self._labels = (labels,) if isinstance(labels, str) else tuple(labels)
        for each in (name, *self._labels):
            if not _NAME.fullmatch(each):
                raise ValueError(
                    f"{each!r} can't name a metric or label. Use letters, digits and _."
                )
        if reserved := set(self._labels) & set(_RESERVED_LABELS):
            raise ValueError(f"The label {reserved.pop()!r} is reserved. Choose another name.")

    def _values(self, labels: dict[str, object]) -> list[float]:
        """Return the values that this series has gathered since the last flush."""
        if labels.keys() != set(self._labels):
            raise TypeError(f"{self._name} has the labels {self._labels}, not {tuple(labels)}.")
        if (buffer := _buffer.get()) is None:
            return []
        series = self, tuple(str(labels[name]) for name in self._labels)
        return buffer.pending.setdefault(series, [])


class Counter(Metric):
    """A total that only grows. The workers' amounts are summed."""

    _kind = "COUNTER"

    def add(self, amount: float = 1, /, **labels: object) -> None:
        if amount < 0:
            raise ValueError(f"{self._name} is a counter, so it can't fall. Use a Gauge.")
        values = self._values(labels)
        values[:] = [sum(values) + float(amount)]


class Gauge(Metric):
    """A current value: the last that any worker set."""

    _kind = "GAUGE"

    def set(self, value: float, /, **labels: object) -> None:
        self._values(labels)[:] = [float(value)]


class Histogram(Metric):
    """A distribution, in TorchServe's fixed buckets from 0.005 to 10."""

    _kind = "HISTOGRAM"

    def observe(self, value: float, /, **labels: object) -> None:
        self._values(labels).append(float(value))


class _Buffer:
    """The metrics that a worker has not yet printed."""

    def __init__(self, model: str, version: str) -> None:
        self.pending: dict[Series, list[float]] = {}
        self.own_labels = f"model_name:{_label(model)},model_version:{_label(version)}"
        self.hostname = _label(socket.gethostname())

    def line(self, series: Series, value: float) -> str:
        metric, values = series
        labels = "".join(f",{k}:{_label(v)}" for k, v in zip(metric._labels, values, strict=True))
        unit = "Seconds" if "_seconds" in metric._name else "None"
        return (
            f"[METRICS]{metric._name}.{unit}:{repr(value).replace('+', '')}|#{self.own_labels}"
            f"{labels}|#type:{metric._kind}|#hostname:{self.hostname},0\n"
        )


_buffer = WorkerLocal[_Buffer | None](None)


def start(model: str, version: str) -> None:
    _buffer.set(_Buffer(model, version))


def forget_counts() -> None:
    """Drop what the warm-up counted. Counters are still reported, as zero."""
    for (metric, _), values in buffer.pending.items() if (buffer := _buffer.get()) else ():
        if not isinstance(metric, Gauge):
            values[:] = [0.0] if isinstance(metric, Counter) else []


def flush() -> None:
    """Print the metrics for the JVM to read. Each line costs it time, so call this once a batch."""
    if buffer := _buffer.get():
        pending, buffer.pending = buffer.pending, {}
        lines = [
            buffer.line(series, value)
            for series, values in pending.items()
            for value in values
            if math.isfinite(value)
        ]
        sys.stdout.flush()
        sys.stdout.buffer.write("".join(lines).encode())
        sys.stdout.buffer.flush()


def _label(value: str) -> str:
    return _UNSAFE.sub("_", value[:_MAX_LABEL_LENGTH]).strip() or "_"
