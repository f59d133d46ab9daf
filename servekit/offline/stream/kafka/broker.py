"""A Broker on Kafka. Delivery is at least once."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from confluent_kafka import Consumer, KafkaException, TopicPartition

from servekit.common.answering import Answer
from servekit.offline.stream.interfaces import Backlog, Message, Streams
from servekit.offline.stream.kafka.errors import Errors
from servekit.offline.stream.kafka.group import OWNER, GroupWatch
from servekit.offline.stream.kafka.offsets import Offsets, Partition
from servekit.offline.stream.kafka.records import read_fields, result_value
from servekit.offline.stream.kafka.settings import Settings
from servekit.offline.stream.kafka.writer import RecordTooLarge, Writer
from servekit.runtime.errors import RequestError, TooLarge
from servekit.runtime.protocols.replies import to_json

_PAUSE_AFTER_SECONDS = 2  # not sooner, since a pause throws away what has been fetched ahead
_LEAVE_SECONDS = 10


class KafkaBroker:
    def __init__(self, settings: Settings, streams: Streams, grace: float) -> None:
        self._settings, self._streams, self._errors = settings, streams, Errors(settings)
        self._handover_seconds = min(grace, settings.poll_seconds / 2)
        self._offsets, self._receipts = Offsets(), itertools.count()
        self._records: dict[bytes, tuple[Any, Partition]] = {}  # of the messages that are held
        self._unread: deque[Any] = deque()  # records that came while no message was wanted
        self._stored: dict[int, int] = {}
        self._writer: Writer | None = None
        self._has_joined, self._is_paused, self._taken_at = False, False, time.monotonic()
        with self._errors.translated():
            self._group = GroupWatch(settings, streams, self._errors)
            self._consumer = Consumer(
                settings.consumer(streams.group) | {"error_cb": self._errors.note}
            )

    def take(self, limit: int, seconds: float) -> list[Message]:
        with self._errors.translated():
            self._join()
            if self._is_paused:
                self._consumer.resume(self._consumer.assignment())
                self._is_paused = False
            self._poll(0 if self._unread else seconds)
            while len(self._unread) < limit and self._poll(0):
                pass
        self._taken_at = time.monotonic()
        return [
            self._as_message(self._unread.popleft()) for _ in range(min(limit, len(self._unread)))
        ]

    def renew(self, receipts: Collection[bytes]) -> None:
        """A consumer that stops polling is thrown out of its group, so it pauses and polls on."""
        with self._errors.translated():
            self._join()
            self._group.check_owner()
            self._store_offsets()
            if time.monotonic() - self._taken_at > min(
                _PAUSE_AFTER_SECONDS, self._settings.poll_seconds / 4
            ):
                self._consumer.pause(self._consumer.assignment())
                self._is_paused = True
                self._poll(0)

    def finish(self, message: Message, answer: Answer, is_dead: bool) -> bool:
        record, partition = self._records[message.receipt]
        if is_held := partition.is_held:
            if is_dead:
                self._write_dead_letter(record, answer)
            self._write_result(record, message, answer)
            self._offsets.finish(partition, record.offset())
        del self._records[message.receipt]
        return is_held

    def backlog(self) -> Backlog:
        lag, held = self._group.lag, len(self._records)
        return Backlog(lag - min(held, lag), held)

    def leave(self) -> None:
        def close() -> None:
            with suppress(KafkaException):
                self._store_offsets()
                self._consumer.close()  # which commits
                self._group.stop()
            if self._writer:
                self._writer.close()

        self._handover_seconds = 0
        (closing := threading.Thread(target=close, daemon=True)).start()
        closing.join(_LEAVE_SECONDS)  # it would wait for a broker that is down

    def _join(self) -> None:
        if not self._has_joined:
            self._group.check()
            self._writer = Writer(self._settings, self._streams, self._errors)
            self._group.start()
            self._consumer.subscribe(
                [self._streams.input], on_revoke=self._hand_over, on_lost=self._release
            )
            self._has_joined = True

    def _poll(self, seconds: float) -> bool:
        self._errors.check()
        if (record := self._consumer.poll(seconds)) is None:
            return False
        if error := record.error():
            self._errors.note(error)
        else:
            self._unread.append(record)
        return True

    def _as_message(self, record: Any) -> Message:
        receipt = b"%d" % next(self._receipts)
        self._records[receipt] = record, self._offsets.take(record.partition(), record.offset())
        fields = {b"id": to_json(_place_of(record))}
        try:
            read_fields(record.value(), fields)
        except RequestError as error:
            return Message(receipt, fields, error)
        return Message(receipt, fields)

    def _store_offsets(self) -> None:
        """librdkafka commits them every second, and before it gives up a partition."""
        topic, owner = self._streams.input, OWNER + self._streams.model
        for number, offset in self._offsets.committable().items() - self._stored.items():
            with suppress(KafkaException):  # the partition has just been lost
                self._consumer.store_offsets(offsets=[TopicPartition(topic, number, offset, owner)])
                self._stored[number] = offset

    def _hand_over(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._offsets.wait_for([each.partition for each in partitions], self._handover_seconds)
        self._store_offsets()
        self._release(consumer, partitions)

    def _release(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        numbers = {each.partition for each in partitions}
        self._offsets.release(numbers)
        self._unread = deque(each for each in self._unread if each.partition() not in numbers)
        self._stored = {n: offset for n, offset in self._stored.items() if n not in numbers}
        with suppress(KafkaException):  # or it would still be paused if it came back
            consumer.resume(partitions)

    def _write_result(self, record: Any, message: Message, answer: Answer) -> None:
        assert self._writer
        topic, model = self._streams.output, self._streams.model
        value = result_value(message.fields, model, answer)
        try:
            self._writer.write(topic, record.key(), value, record.headers())
        except RecordTooLarge as limit:
            error = TooLarge(
                f"The result has {len(value):,} bytes, and is over {limit}. Raise that limit."
            )
            failure = Answer.failure(error)._replace(version=answer.version)
            try:
                self._writer.write(
                    topic,
                    record.key(),
                    result_value(message.fields, model, failure),
                    record.headers(),
                )
            except RecordTooLarge:  # the input's own `meta`, `id`, key or headers are too large
                self._writer.write(
                    topic,
                    _short(record.key()),
                    result_value({b"id": to_json(_place_of(record))}, model, failure),
                    None,
                )

    def _write_dead_letter(self, record: Any, answer: Answer) -> None:
        assert self._writer
        own = [("error", answer.json), ("input", _place_of(record).encode())]
        headers = [each for each in record.headers() or () if each[0] not in dict(own)]
        try:
            self._writer.write(
                self._streams.dead_letters, record.key(), record.value(), headers + own
            )
        except RecordTooLarge:  # the header `input` says where it still is
            self._writer.write(self._streams.dead_letters, _short(record.key()), b"", own)


def _place_of(record: Any) -> str:
    return f"{record.partition()}-{record.offset()}"


def _short(key: bytes | None) -> bytes | None:
    return key and key[:256]
