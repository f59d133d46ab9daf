"""servekit stream, on a real Redis and a real server."""

import json
import time
from contextlib import contextmanager

import httpx
import pytest

from loadtests.redis_server import RedisServer
from servekit.common.answering import Answer
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.offline.stream.interfaces import Streams, Unavailable
from servekit.offline.stream.redis_broker import RedisBroker
from tests.support import free_port, plain, program, wait_for


@contextmanager
def consuming(folder, model, broker, *arguments):
    streams = "--redis", broker.url, "--input", "in", "--output", "out", "--claim-after", 2
    with folder.start("stream", model, *streams, *arguments) as consumer:
        try:
            yield consumer
        finally:
            consumer.kill()


def outputs(broker):
    """The output messages by id. No id may appear twice."""
    entries = [fields for _, fields in broker.client.xrange("out")]
    by_id = {
        fields.pop(b"id").decode(): {
            key.decode(): json.loads(fields[key]) for key in fields.keys() & {b"result", b"error"}
        }
        for fields in entries
    }
    assert len(by_id) == len(entries)
    return by_id


def pending(broker):
    return broker.client.xpending("in", "out")["pending"]


def reds(*values):
    return [{"id": n, "image": plain((red, 0, 0))} for n, red in enumerate(values)]


def test_2000_messages_get_one_result_each_through_kills_and_restarts(fragile, broker):
    # A few slow ones, so that there is always work in hand when something is killed.
    values = [4 if n % 250 == 200 else 10 + n % 200 for n in range(2000)]
    broker.add("in", reds(*values))

    def reach(count):
        wait_for(lambda: broker.client.xlen("out") >= count, 180)

    with consuming(fragile, "fragile", broker) as one, consuming(fragile, "fragile", broker) as two:
        with fragile.serving() as server:
            assert all(any("Reading" in line for line in each.stdout) for each in (one, two))
            reach(300)
            one.kill()
            reach(600)
            server.stop(seconds=0)
        assert 0 < pending(broker) <= 16
        with fragile.serving():
            reach(1100)
            broker.kill()
            time.sleep(0.5)
            broker.start()
            assert broker.client.xlen("out") < 2000
            reach(2000)
            wait_for(lambda: not pending(broker))
            two.terminate()
            assert two.wait(60) == 0
    assert outputs(broker) == {str(n): {"result": {"red": red}} for n, red in enumerate(values)}
    assert not broker.client.exists("in:dead")


@pytest.mark.parametrize("flags", [[], ["--in-process"]], ids=["rest", "in-process"])
def test_bad_messages_dead_letters_metrics_and_sigterm(fragile, broker, flags):
    port, image = free_port(), plain("red")
    broker.add("in", reds(20, 250, 21, 1))  # 250 ends the worker, and 1 raises
    odd = [{"image": b"{text"}, {"file": image}, {"image": image, "size": 1}]
    odd += [{"image": image, "options": "[1]"}]
    broker.add("in", [fields | {"id": f"bad {n}"} for n, fields in enumerate(odd)])
    nameless = broker.client.xadd("in", {"image": image, "meta": b"\xff unread"}).decode()
    if not flags:
        fragile.serve()

    def metrics():
        return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text

    with consuming(fragile, "fragile", broker, "--metrics-port", port, *flags) as consumer:
        wait_for(lambda: broker.client.xlen("out") == 9, 180)
        answers = outputs(broker)
        assert [answers[key]["result"]["red"] for key in ("0", "2", nameless)] == [20, 21, 255]
        assert [answers[key]["error"]["type"] for key in "13"] == ["ModelCrashed", "HandlerError"]
        assert [answers[f"bad {n}"]["error"]["code"] for n in range(4)] == [415, 400, 400, 400]
        assert "put your own data in `meta`" in answers["bad 2"]["error"]["message"]
        version = Archive.read(fragile.archive("fragile")).record.version.encode()
        entries = [fields for _, fields in broker.client.xrange("out")]
        assert {(e[b"model"], e[b"version"]) for e in entries} == {(b"fragile", version)}
        assert [e[b"meta"] for e in entries if b"meta" in e] == [b"\xff unread"]
        ((_, letter),) = broker.client.xrange("in:dead")
        assert (letter[b"id"], letter[b"image"]) == (b"1", plain((250, 0, 0)))
        wait_for(lambda: 'messages_total{outcome="error"} 5.0' in metrics())

        broker.add("in", [{"image": plain((4, 0, 0))}] * 200)
        wait_for(lambda: pending(broker))
        wait_for(lambda: "servekit_stream_lag_messages 0.0" not in metrics())
        consumer.terminate()
        assert consumer.wait(60) == 0
    assert pending(broker) == 0
    assert 9 < broker.client.xlen("out") < 200


def test_a_claimed_message_is_finished_once_and_a_failed_write_acknowledges_nothing(broker):
    streams = Streams("in", "out", "dead", "out", "m")
    slow, other = (RedisBroker(broker.url, streams, claim_after=0) for _ in range(2))
    broker.add("in", reds(1))
    (message,) = slow.take(5, 0.1)
    assert other.take(5, 0.1) == [message]
    broker.client.set("out", "no stream")
    with pytest.raises(Unavailable):
        other.finish(message, Answer(b"1"), False)
    assert pending(broker) == 1
    broker.client.delete("out")
    assert [each.finish(message, Answer(b"1"), False) for each in (other, slow)] == [True, False]
    assert outputs(broker) == {"0": {"result": 1}}


def test_after_a_failover_the_consumer_connects_again(broker):
    consumer = RedisBroker(broker.url, Streams("in", "out", "dead", "out", "m"), claim_after=60)
    broker.add("in", reds(1))
    (message,) = consumer.take(1, 0.1)

    def connections():
        return {each["id"] for each in broker.client.client_list()} - {
            str(broker.client.client_id())
        }

    (old,) = connections()
    broker.client.replicaof("127.0.0.1", free_port())
    with pytest.raises(Unavailable, match=r"(?i)read.?only"):
        consumer.finish(message, Answer(b"1"), False)
    broker.client.replicaof("NO", "ONE")
    assert consumer.finish(message, Answer(b"1"), False)
    assert old not in connections()  # a name that now leads elsewhere is looked up again


def test_a_cluster_is_refused_unless_one_node_holds_the_streams(tmp_path):
    flags = "--cluster-enabled", "yes", "--cluster-port", str(free_port())
    with RedisServer(tmp_path / "redis", free_port(), program("redis-server"), *flags) as node:
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_for(lambda: b"state:ok" in node.client.execute_command("CLUSTER", "INFO"))
        with pytest.raises(UserError, match="hash tag"):
            RedisBroker(node.url, Streams("in", "out", "dead", "out", "m"), 60).take(1, 0.1)
        node.add("{a}in", reds(1))
        tagged = RedisBroker(node.url, Streams("{a}in", "{a}out", "{a}dead", "out", "m"), 60)
        (message,) = tagged.take(1, 0.1)
        assert tagged.finish(message, Answer(b"1"), False)


def test_a_group_keeps_its_place_and_refuses_a_second_model(broker):
    def consumer(model, group="out"):
        return RedisBroker(broker.url, Streams("in", "out", "dead", group, model), 60)

    broker.add("in", reds(1, 2))
    broker.client.xgroup_create("in", "out", id=broker.client.xrange("in")[0][0])
    (message,) = (cats := consumer("cats")).take(5, 0.1)
    cats.finish(message, Answer(b"1"), False)
    cats.leave()
    with pytest.raises(UserError, match="Give dogs its own --group") as raised:
        consumer("dogs").take(5, 0.1)
    assert len(consumer("dogs", "dogs").take(5, 0.1)) == 2
    broker.client.execute_command(*str(raised.value).split("`")[1].split()[1:])
    assert consumer("dogs").take(5, 0.1) == []
