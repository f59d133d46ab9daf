"""servekit stream on Kafka: the mock cluster, or the brokers in SERVEKIT_TEST_KAFKA."""

import base64
import json
import os
import random
import time
from contextlib import contextmanager, suppress

import httpx
import pytest
from confluent_kafka import KafkaError

from loadtests.kafka_cluster import FETCH, OFFSET_COMMIT, PRODUCE, KafkaCluster
from servekit.common.answering import Answer
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.offline.stream.interfaces import Streams
from servekit.offline.stream.kafka.broker import KafkaBroker
from servekit.offline.stream.kafka.offsets import Offsets
from servekit.offline.stream.kafka.settings import Settings
from tests.support import free_port, plain, wait_for


class Topics:
    def __init__(self, cluster):
        self.cluster, (self.input, self.output) = cluster, cluster.topics()
        self.claim_after = 2 if cluster.is_mock else 6

    def add(self, values, first=0, **more):
        self.cluster.add(self.input, values, first, **more)

    def results(self):
        """By key. They arrive in any order, since the output has several partitions."""
        return {int(e.key()): json.loads(e.value()) for e in self.cluster.records(self.output)}

    def reach(self, count):
        wait_for(lambda: len(self.results()) >= count, 120)
        return self.results()

    @property
    def repeats(self):
        return len(self.cluster.records(self.output)) - len(self.results())

    def committed(self, model="m"):
        return self.cluster.committed(f"{self.output}.{model}", self.input)

    def broker(self, model="m", group=None, config=None):
        names = self.input, self.output, f"{self.input}.dead", group or f"{self.output}.{model}"
        settings = Settings(self.cluster.servers, config, self.claim_after)
        return KafkaBroker(settings, Streams(*names, model), grace=10)

    @contextmanager
    def consuming(self, folder, model, *more):
        flags = "--kafka", self.cluster.servers, "--input", self.input, "--output", self.output
        with folder.start(
            "stream", model, *flags, "--claim-after", self.claim_after, *more
        ) as consumer:
            try:
                yield consumer
            finally:
                consumer.kill()


@pytest.fixture
def topics():
    with KafkaCluster(os.environ.get("SERVEKIT_TEST_KAFKA")) as cluster:
        yield Topics(cluster)


@pytest.fixture
def breakable(topics):
    if not topics.cluster.is_mock:
        pytest.skip("breaks the broker")
    return topics


def take(broker, count):
    taken = []
    wait_for(lambda: taken.extend(broker.take(count - len(taken), 0.1)) or len(taken) == count)
    return taken


def idle(broker, seconds):
    """Do as a consumer that is full does."""
    for _ in range(round(4 * seconds)):
        broker.renew([])
        time.sleep(0.25)


def test_no_message_is_lost_through_kills_and_broker_errors(fragile, breakable):
    topics, values = breakable, [4 if n % 100 == 50 else 10 + n % 200 for n in range(1200)]
    images, cluster = [plain((red, 0, 0)) for red in values], breakable.cluster
    with (
        fragile.serving(),
        topics.consuming(fragile, "fragile") as one,
        topics.consuming(fragile, "fragile") as two,
    ):
        topics.add(images[:400])
        topics.reach(150)
        one.kill()
        topics.add(images[400:], 400)
        cluster.fail_next(
            PRODUCE, KafkaError.NOT_ENOUGH_REPLICAS, KafkaError._TRANSPORT, KafkaError.UNKNOWN
        )
        cluster.fail_next(FETCH, KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError._TRANSPORT)
        cluster.fail_next(OFFSET_COMMIT, KafkaError.NOT_COORDINATOR, KafkaError.UNKNOWN_MEMBER_ID)
        topics.reach(700)
        cluster.restart(1)
        results = topics.reach(len(values))
        wait_for(lambda: topics.committed("fragile") == len(values))
        two.terminate()
        assert two.wait(60) == 0
    assert [results[n]["result"]["red"] for n in range(len(values))] == values


@pytest.mark.parametrize("flags", [[], ["--in-process"]], ids=["rest", "in-process"])
def test_values_dead_letters_metrics_and_sigterm(fragile, topics, flags):
    port, image = free_port(), base64.b64encode(plain("red")).decode()
    meta = '{"user": 12345678901234567890.10,  "tags": ["\\u00e9"]}'
    written = [
        f' {{"id": 7, "meta": {meta}, "image": "{image}", "options": {{}}}} ',
        f'{{"image": "{image}", "user_id": 3}}',
        '{"image": "#", "meta": "kept"}',
        '{"image": ',
        '{"source": "photos:a.png"}',
    ]
    topics.add(
        [*(each.encode() for each in written), None, plain((250, 0, 0)), plain((20, 0, 0))],
        headers={"trace": b"1"},
    )
    if not flags:
        fragile.serve()

    def metrics():
        return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text

    with topics.consuming(fragile, "fragile", "--metrics-port", port, *flags) as consumer:
        results, version = topics.reach(8), Archive.read(fragile.archive("fragile")).record.version
        assert {(e["model"], e["version"]) for e in results.values()} == {("fragile", version)}
        assert (results[0]["id"], results[0]["result"], results[7]["result"]) == (
            7,
            {"red": 255},
            {"red": 20},
        )
        assert any(meta.encode() in each.value() for each in topics.cluster.records(topics.output))
        assert [results[n]["error"]["code"] for n in range(1, 7)] == [400] * 5 + [500]
        assert ("`meta`" in results[1]["error"]["message"], results[2]["meta"]) == (True, "kept")
        assert {tuple(e.headers()) for e in topics.cluster.records(topics.output)} == {
            (("trace", b"1"),)
        }
        (letter,) = wait_for(lambda: topics.cluster.records(f"{topics.input}.dead"))
        assert (letter.key(), letter.value()) == (b"6", plain((250, 0, 0)))
        assert json.loads(dict(letter.headers())["error"])["type"] == "ModelCrashed"

        wait_for(lambda: "servekit_stream_lag_messages 0.0" in metrics())
        topics.add([plain((4, 0, 0))] * 200, 8)
        wait_for(lambda: "servekit_stream_lag_messages 1" in metrics())
        consumer.terminate()
        assert consumer.wait(60) == 0
    committed = topics.committed("fragile")
    assert 8 < committed == len(topics.reach(committed)) < 200
    assert topics.repeats == 0


def test_an_offset_never_passes_an_unfinished_message():
    rng = random.Random(0)
    for _ in range(200):
        offsets, taken = Offsets(), sorted(rng.sample(range(30), 12))  # compaction leaves gaps
        partition, waiting = [offsets.take(0, each) for each in taken][-1], set(taken)
        for offset in rng.sample(taken, len(taken)):
            offsets.finish(partition, offset)
            waiting.remove(offset)
            assert offsets.committable() == {0: min(waiting, default=taken[-1] + 1)}


def test_a_slow_model_keeps_its_partitions_and_commits_nothing_past_its_message(topics, tmp_path):
    (config := tmp_path / "kafka.properties").write_text(
        f"max.poll.interval.ms={1000 * topics.claim_after}"
    )
    topics.add([b"a"] * 6, partition=0)
    first, slow, third = take(broker := topics.broker(config=config), 3)
    assert all(broker.finish(each, Answer(b"1"), False) for each in (first, third))
    idle(broker, 2.5 * topics.claim_after)
    assert topics.committed() == 1
    assert all(broker.finish(each, Answer(b"1"), False) for each in [slow, *take(broker, 3)])
    broker.leave()
    assert (topics.committed(), len(topics.reach(6)), topics.repeats) == (6, 6, 0)


def test_a_consumer_that_joins_or_leaves_repeats_nothing(fragile, topics, tmp_path):
    # In the classic protocol, the mock refuses a commit while members join. A real broker does not.
    protocol = "consumer" if topics.cluster.is_mock else "classic"
    (config := tmp_path / "kafka.properties").write_text(f"group.protocol={protocol}")
    flags = "fragile", "--kafka-config", config
    images = [plain((4 if n % 4 == 0 else 20, 0, 0)) for n in range(2000)]
    with fragile.serving(), topics.consuming(fragile, *flags) as one:
        topics.add(images[:40])
        topics.reach(5)
        with topics.consuming(fragile, *flags, "--metrics-port", port := free_port()) as two:
            count = 40

            def second_has_answered():
                nonlocal count
                if len(topics.results()) > count - 16:
                    topics.add(images[count : count + 8], count)
                    count += 8
                with suppress(httpx.TransportError):
                    return (
                        'outcome="result"} 0.0'
                        not in httpx.get(f"http://127.0.0.1:{port}", trust_env=False).text
                    )

            wait_for(second_has_answered)
            one.terminate()
            assert one.wait(60) == 0
            topics.reach(count)
            assert two.poll() is None
    assert topics.repeats == 0


def test_a_result_past_the_limit_becomes_an_error_that_names_it(breakable, tmp_path):
    (config := tmp_path / "kafka.properties").write_text("message.max.bytes = 2000\r\n")
    breakable.add([b"a", b"b", b'{"image": "YQ==", "meta": "%b"}' % (b"x" * 3000)], partition=0)
    large, refused, wordy = take(broker := breakable.broker(config=config), 3)
    broker.finish(large, Answer(b"1" * 3000), False)
    breakable.cluster.fail_next(PRODUCE, KafkaError.MSG_SIZE_TOO_LARGE)
    for each in (refused, wordy):
        broker.finish(each, Answer(b"1"), False)
    broker.leave()
    messages = {key: each["error"]["message"] for key, each in breakable.reach(3).items()}
    assert "message.max.bytes in --kafka-config, which is 2,000" in messages[0]
    assert f"max.message.bytes of the topic {breakable.output!r}" in messages[1]
    assert breakable.committed() == 3


def test_each_model_gets_every_message_and_a_shared_group_is_refused(topics):
    topics.add([b"a"] * 4)
    for model in ("cats", "dogs"):
        for message in take(broker := topics.broker(model), 4):
            broker.finish(message, Answer(b"1"), False)
        broker.leave()
    with pytest.raises(UserError, match=r"belongs to the model cats.*Give dogs its own --group"):
        topics.broker("dogs", group=f"{topics.output}.cats").take(1, 0.1)


@pytest.mark.parametrize("part", ["input", "output"])
def test_a_missing_topic_is_named(breakable, part):
    breakable.cluster.mock(
        "topic_set_error",
        (name := getattr(breakable, part)).encode(),
        KafkaError.UNKNOWN_TOPIC_OR_PART,
    )
    with pytest.raises(UserError, match=f"{name}.*Create the topic"):
        breakable.broker().take(1, 0.1)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "security.protocol=sasl_plaintext\nsasl.mechanism=PLAIN\nsasl.username=me",
            "Check security.protocol and the sasl",
        ),
        ("sasl.usrname=me", "sasl.usrname.*Correct --kafka-config"),
        ("hunter2", "line 2: write each property as name=value"),
        ("enable.auto.offset.store=true", "line 2: remove enable.auto.offset.store"),
        ("acks=1", "acks"),
    ],
)
def test_a_refused_login_or_property_ends_the_consumer_and_shows_no_secret(
    breakable, tmp_path, lines, message
):
    (config := tmp_path / "kafka.properties").write_text(f"sasl.password=hunter2\n{lines}")
    with pytest.raises(UserError, match=message) as raised:
        breakable.broker(config=config).take(1, 0.1)
    assert "hunter2" not in str(raised.value)
