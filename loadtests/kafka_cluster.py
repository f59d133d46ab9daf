"""A private Kafka on loopback: librdkafka's mock cluster, which speaks the real protocol.

It keeps only a few MB a partition, and has no SASL, TLS or transactions.
"""

import ctypes
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import confluent_kafka
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

PRODUCE, FETCH, OFFSET_COMMIT = 0, 1, 8  # the protocol's request types
_QUIET = {"log_level": 0}


class KafkaCluster:
    """With `servers`, it uses that real cluster, and can't break it."""

    def __init__(self, servers: str | None = None, brokers: int = 1) -> None:
        self.is_mock = not servers
        self.servers = servers or self._start_mock(brokers)
        self._client: dict[str, Any] = {"bootstrap.servers": self.servers} | _QUIET
        self._producer = Producer(
            self._client | {"message.max.bytes": 10**7, "enable.idempotence": True}
        )
        self._readers: dict[str, tuple[Consumer, list[Any]]] = {}

    def topics(self, partitions: int = 2) -> tuple[str, str]:
        """Create an input, its dead letters and an output. Returns the first's and last's names."""
        names = [f"in-{(tag := secrets.token_hex(4))}", f"in-{tag}.dead", f"out-{tag}"]
        if self.is_mock:
            for name in names:
                self.mock("topic_create", name.encode(), partitions, 1)
        else:
            admin = AdminClient(self._client)
            for each in admin.create_topics([NewTopic(e, partitions) for e in names]).values():
                each.result()
        return names[0], names[2]

    def add(self, topic: str, values: Iterable[bytes | None], first: int = 0, **more: Any) -> None:
        """Each record's key is its number."""
        for number, value in enumerate(values, first):
            self._producer.produce(topic, value, b"%d" % number, **more)
        assert not self._producer.flush(60)

    def records(self, topic: str) -> list[Any]:
        """All that the topic has been seen to hold so far."""
        if topic not in self._readers:
            reader = Consumer(
                self._client
                | {"group.id": "reader", "enable.auto.commit": False, "fetch.wait.max.ms": 100}
            )
            reader.assign(self._partitions(reader, topic, confluent_kafka.OFFSET_BEGINNING))
            self._readers[topic] = reader, []
        reader, records = self._readers[topic]
        records += (each for each in reader.consume(100_000, 0.05) if not each.error())
        return records

    def committed(self, group: str, topic: str) -> int:
        """The sum of the group's offsets."""
        with Consumer(self._client | {"group.id": group}) as client:
            return sum(
                max(0, e.offset) for e in client.committed(self._partitions(client, topic, 0), 10)
            )

    def mock(self, function: str, *arguments: Any) -> None:
        """Call one of rdkafka_mock.h's functions on the cluster."""
        getattr(self._library, f"rd_kafka_mock_{function}")(self._cluster, *arguments)

    def fail_next(self, request: int, *errors: int) -> None:
        self.mock(
            "push_request_errors_array",
            request,
            ctypes.c_size_t(len(errors)),
            (ctypes.c_int * len(errors))(*errors),
        )

    def restart(self, seconds: float) -> None:
        self.mock("broker_set_down", 1)
        time.sleep(seconds)
        self.mock("broker_set_up", 1)

    def _partitions(self, client: Consumer, topic: str, offset: int) -> list[TopicPartition]:
        return [
            TopicPartition(topic, n, offset)
            for n in client.list_topics(topic, 10).topics[topic].partitions
        ]

    def _start_mock(self, brokers: int) -> str:
        """Python's client has no calls for the mock, so this uses the library that it loaded."""
        path = next(e for e in Path("/proc/self/maps").read_text().split() if "/librdkafka" in e)
        library = self._library = ctypes.CDLL(path)
        for name in ("conf_new", "new", "mock_cluster_new"):
            getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        settings, problem = (
            ctypes.c_void_p(library.rd_kafka_conf_new()),
            ctypes.create_string_buffer(512),
        )
        library.rd_kafka_conf_set(settings, b"log_level", b"0", problem, ctypes.c_size_t(512))
        self._handle = ctypes.c_void_p(
            library.rd_kafka_new(0, settings, problem, ctypes.c_size_t(512))
        )
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._handle, brokers))
        self.mock("group_initial_rebalance_delay_ms", 100)
        return str(library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reader, _records in self._readers.values():
            reader.close()
        if self.is_mock:
            self.mock("cluster_destroy")
            self._library.rd_kafka_destroy(self._handle)
