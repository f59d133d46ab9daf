"""Compare a Kafka consumer's throughput with the server's, or drill it with kills.

    python -m loadtests.benchmarks.queues speed|drill IMAGES [MODEL]

Run this in a project that has no stores.yaml, and whose server you have started for it. It starts
librdkafka's mock cluster and, for `speed`, SeaweedFS's `weed`.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count, cycle, islice
from pathlib import Path

import s3fs
import yaml

from loadtests.benchmarks.offline import SERVEKIT, describe, folder_of_links, served_throughput
from loadtests.kafka_cluster import KafkaCluster
from loadtests.s3_server import s3_server
from servekit.bench.analysis.stats import mean_interval, paired_ratio
from servekit.common.input_files import image_files
from servekit.common.project import Project
from servekit.server.process import Server

ROUNDS, FILES, WARM_UP, PARTITIONS = 10, 700, 100, 48  # the mock keeps 5 MB a partition
MESSAGES, KILL_EVERY = 10_000, 500


@contextmanager
def consumer(
    model: str, kafka: KafkaCluster, topics: tuple[str, str], *more: str
) -> Iterator["subprocess.Popen[bytes]"]:
    flags = [f"--kafka={kafka.servers}", f"--input={topics[0]}", f"--output={topics[1]}", *more]
    with subprocess.Popen(
        [*SERVEKIT, "stream", model, *flags], stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def throughput(model: str, values: Sequence[bytes], *more: str) -> float:
    """Messages a second, by their results' timestamps, after the first hundred."""
    with KafkaCluster() as kafka:
        kafka.add((topics := kafka.topics(PARTITIONS))[0], islice(cycle(values), FILES))
        with consumer(model, kafka, topics, *more) as process:
            while len(results := kafka.records(topics[1])) < FILES and process.poll() is None:
                time.sleep(0.5)
        assert sum(b'"result"' in each.value() for each in results) == FILES
        times = sorted(each.timestamp()[1] / 1000 for each in results)
    return float((FILES - 1 - WARM_UP) / (times[-1] - times[WARM_UP]))


@contextmanager
def store(settings: dict[str, object]) -> Iterator[None]:
    with (path := Project().stores).open("x") as file:
        yaml.dump({"photos": settings}, file)
    try:
        yield
    finally:
        path.unlink()


def speed(images: Path, model: str, temp: Path) -> None:
    folder, files = folder_of_links(images, FILES, temp / "images"), image_files(images)
    names = [json.dumps({"source": f"photos:{each.name}"}).encode() for each in files]
    with s3_server(
        temp / "s3", "bench", count(random.randrange(12_000, 20_000), 2).__next__
    ) as ready:
        s3fs.S3FileSystem(**(options := ready())).pipe(
            {f"models/{e.name}": e.read_bytes() for e in files}
        )
        modes = {
            "served": lambda: served_throughput(model, folder),
            "Kafka": lambda: throughput(model, [each.read_bytes() for each in files]),
            "Kafka and S3": lambda: throughput(model, names, "--sources=photos"),
        }
        rates: dict[str, list[float]] = {name: [] for name in modes}
        served_throughput(model, folder)  # warms the JVM
        with store({"url": "s3://models", "options": options}):
            for _ in range(ROUNDS):
                for name in random.sample(list(modes), len(modes)):
                    rates[name].append(modes[name]())
    for name, each in rates.items():
        ratio = describe(paired_ratio(each, rates["served"]))
        print(f"{name:<13} {describe(mean_interval(each))} images/s, {ratio} of served")


def drill(images: Path, model: str, temp: Path) -> None:
    """Two consumers run. In turn, one of them or a worker is killed, and replaced."""
    server, files, kills = Server.running(Project()), image_files(images), [0, 0]
    labels = [
        server.client.predict(model, e.read_bytes())["predictions"][0]["label"] for e in files
    ]
    names = [json.dumps({"source": f"photos:{each.name}"}).encode() for each in files]
    with KafkaCluster() as kafka, store({"url": str(images.resolve())}), ExitStack() as stack:
        kafka.add((topics := kafka.topics(8))[0], islice(cycle(names), MESSAGES))

        def start() -> "subprocess.Popen[bytes]":
            return stack.enter_context(
                consumer(model, kafka, topics, "--sources=photos", "--claim-after=4")
            )

        consumers, deadline = [start(), start()], time.monotonic() + 900
        while (
            len({e.key() for e in kafka.records(topics[1])}) < MESSAGES
            and time.monotonic() < deadline
        ):
            if len(kafka.records(topics[1])) > (1 + sum(kills)) * KILL_EVERY:
                if sum(kills) % 2:
                    consumers.pop(0).kill()
                    consumers.append(start())
                elif workers := server.client.status().defaults[model].workers:
                    os.kill(random.choice(workers).pid, signal.SIGKILL)
                kills[sum(kills) % 2] += 1
            time.sleep(0.3)
        results = [(int(e.key()), json.loads(e.value())) for e in kafka.records(topics[1])]
    right = {
        n
        for n, e in results
        if "result" in e and e["result"]["predictions"][0]["label"] == labels[n % len(files)]
    }
    answered = len({number for number, _ in results})
    print(f"{kills[0]} workers and {kills[1]} consumers were killed.")
    print(f"Of {MESSAGES:,} messages, {MESSAGES - answered} were lost, and {len(right):,} right.")
    print(f"{len(results) - answered:,} results were repeats.")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("speed", "drill"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        (speed if sys.argv[1] == "speed" else drill)(
            Path(sys.argv[2]), (*sys.argv[3:], "resnet18")[0], Path(scratch)
        )
