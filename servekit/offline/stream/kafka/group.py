"""Watches a consumer group from outside: its lag, and the model that its offsets belong to."""

import math
import threading
from contextlib import suppress

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaException, TopicPartition

from servekit.common.errors import UserError
from servekit.offline.stream.interfaces import Streams, Unavailable
from servekit.offline.stream.kafka.errors import Errors
from servekit.offline.stream.kafka.settings import Settings

OWNER = "servekit model "  # and its name, in each committed offset's metadata
_EVERY_SECONDS, _TIMEOUT_SECONDS = 2, 5


class GroupWatch:
    def __init__(self, settings: Settings, streams: Streams, errors: Errors) -> None:
        # It never subscribes, so it is no member, and its slow calls hold up no poll.
        self._client = Consumer(settings.consumer(streams.group) | {"error_cb": errors.note})
        self._streams, self._errors, self._stopped = streams, errors, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.lag: float = math.nan  # the messages after the committed offsets
        self._other_model = ""

    def check(self) -> None:
        """Raises if the input is missing, or if the group is another model's."""
        try:
            with self._errors.translated():
                self._measure()
        finally:
            self._client.poll(0)
            self._errors.check()
        self.check_owner()

    def start(self) -> None:
        self._thread.start()

    def check_owner(self) -> None:
        if self._other_model:
            raise UserError(
                f"The group {self._streams.group!r} belongs to the model {self._other_model}, and "
                "two models in one group would each see only some of the messages. Give "
                f"{self._streams.model} its own --group, or none."
            )

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        self._client.close()

    def _watch(self) -> None:
        while not self._stopped.wait(_EVERY_SECONDS):
            with suppress(KafkaException, UserError, Unavailable):
                self._client.poll(0)
                self._measure()

    def _measure(self) -> None:
        client, name = self._client, self._streams.input
        if (topic := client.list_topics(name, _TIMEOUT_SECONDS).topics[name]).error:
            raise self._errors.as_exception(topic.error, name)

        def at(offset: int) -> list[TopicPartition]:
            return [TopicPartition(name, number, offset) for number in topic.partitions]

        committed = client.committed(at(0), _TIMEOUT_SECONDS)
        firsts, ends = (
            client.offsets_for_times(at(e), _TIMEOUT_SECONDS)
            for e in (OFFSET_BEGINNING, OFFSET_END)
        )
        self.lag = sum(
            max(0, end.offset - max(own.offset, first.offset))
            for own, first, end in zip(committed, firsts, ends, strict=True)
        )
        owners = {
            e.metadata.removeprefix(OWNER)
            for e in committed
            if e.metadata and e.metadata.startswith(OWNER)
        }
        self._other_model = min(owners - {self._streams.model}, default="")
