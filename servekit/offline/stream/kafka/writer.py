"""Writes results and dead letters, and waits until Kafka has acknowledged each."""

import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, admin

from servekit.offline.stream.interfaces import Streams, Unavailable
from servekit.offline.stream.kafka.errors import Errors
from servekit.offline.stream.kafka.settings import Settings

_TIMEOUT_SECONDS, _DESCRIBE_SECONDS = 5, 2
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


class RecordTooLarge(Exception):
    """Its text names the limit."""


class Writer:
    def __init__(self, settings: Settings, streams: Streams, errors: Errors) -> None:
        topics, self._errors = (streams.output, streams.dead_letters), errors
        self._limits = _limits_of(topics, settings)
        properties = settings.producer(max(self._limits.values(), default=None))
        self._max_bytes = int(properties["message.max.bytes"])
        self._producer = Producer(properties | {"error_cb": errors.note})
        for name in topics:
            if error := self._producer.list_topics(name, _TIMEOUT_SECONDS).topics[name].error:
                raise errors.as_exception(error, name)
        self._is_open = True
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def write(self, topic: str, key: bytes | None, value: bytes | None, headers: Any) -> None:
        reports: SimpleQueue[KafkaError | None] = SimpleQueue()
        try:
            self._producer.produce(
                topic, value, key, on_delivery=lambda error, _: reports.put(error), headers=headers
            )
        except BufferError:
            raise Unavailable("Kafka: the producer's queue is full.") from None
        except KafkaException as refusal:
            if refusal.args[0].code() in _TOO_LARGE and self._max_bytes != self._limits.get(topic):
                raise RecordTooLarge(
                    f"message.max.bytes in --kafka-config, which is {self._max_bytes:,}"
                ) from None
            reports.put(refusal.args[0])
        if (error := reports.get()) is None:
            return
        if error.code() not in _TOO_LARGE:
            raise self._errors.as_exception(error, topic)
        known = f", which is {self._limits[topic]:,}" if topic in self._limits else ""
        raise RecordTooLarge(f"max.message.bytes of the topic {topic!r}{known}")

    def close(self) -> None:
        self._is_open = False
        self._thread.join()

    def _poll(self) -> None:
        while self._is_open:
            try:
                self._producer.poll(0.2)
            except KafkaException as error:
                self._errors.note(error.args[0])


def _limits_of(topics: tuple[str, ...], settings: Settings) -> dict[str, int]:
    """Each topic's largest record, if this user may ask."""
    client, limits = admin.AdminClient(settings.client()), {}
    resources = [admin.ConfigResource("topic", e) for e in topics]  # type: ignore[attr-defined]
    for resource, answer in client.describe_configs(
        resources, request_timeout=_DESCRIBE_SECONDS
    ).items():
        with suppress(KafkaException, KeyError):
            limits[resource.name] = min(int(answer.result()["max.message.bytes"].value), 10**9)
    return limits
