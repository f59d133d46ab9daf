"""Compare the throughput of `batch` and `stream` with the server's, or measure batch's memory.

    python -m loadtests.benchmarks.offline speed|memory IMAGES [MODEL]

`speed` needs redis-server, and a server that this folder has started.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import psutil

from loadtests.redis_server import RedisServer
from servekit.bench.analysis.stats import mean_interval, paired_ratio
from servekit.bench.load import targets
from servekit.bench.load.generator import generate
from servekit.bench.load.plan import TIMEOUT_SECONDS, Load, Plan
from servekit.bench.report.text import bounds, number
from servekit.common.input_files import image_files
from servekit.common.intervals import Interval
from servekit.common.memory import memory_mib
from servekit.server.private import free_ports

SERVEKIT = [sys.executable, "-m", "servekit"]
ROUNDS, FILES, USERS, SECONDS = 10, 500, 32, 6


def folder_of_links(images: Path, count: int, folder: Path) -> Path:
    folder.mkdir()
    for place, image in enumerate(islice(cycle(image_files(images)), count)):
        (folder / f"{place:06}{image.suffix}").symlink_to(image.resolve())
    return folder


def served_throughput(model: str, folder: Path) -> float:
    target = targets.prepare(targets.locate(model, []), folder, TIMEOUT_SECONDS)
    load = Load(mode="users", amount=USERS)
    plan = Plan(targets=[target], load=load, seconds=SECONDS, warm_up=1, timeout=30, seed=0)
    return generate(plan).throughput


def start_batch(model: str, folder: Path) -> "subprocess.Popen[str]":
    (out := folder.with_suffix(".jsonl")).unlink(missing_ok=True)
    command = [*SERVEKIT, "batch", model, str(folder), "--out", str(out)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def batch_throughput(model: str, folder: Path) -> float:
    """Images a second as `batch` prints them, counted from when its model has loaded."""
    printed, _ = start_batch(model, folder).communicate()
    assert ", 0 errors" in printed, printed
    return float(re.findall(r"([\d.]+) a second", printed.replace(",", ""))[0])


def stream_throughput(model: str, folder: Path, broker: RedisServer) -> float:
    """Images a second, from the consumer's first read to its last result."""
    broker.client.delete("in", "out")
    command = [*SERVEKIT, "stream", model, "--redis", broker.url, "--input=in", "--output=out"]
    broker.add("in", [{"image": path.read_bytes()} for path in image_files(folder)])
    with subprocess.Popen(command, stdout=subprocess.PIPE) as consumer:
        assert consumer.stdout and consumer.stdout.readline()
        began = time.time()
        while broker.client.xlen("out") < FILES and consumer.poll() is None:
            time.sleep(0.25)
        consumer.terminate()
        consumer.communicate()
    written = broker.client.xrange("out")
    assert sum(b"result" in fields for _, fields in written) == FILES
    return FILES / (int(written[-1][0].partition(b"-")[0]) / 1000 - began)


def describe(interval: Interval) -> str:
    return f"{number(interval.value)} ({bounds(interval)})"


def speed(images: Path, model: str, temp: Path) -> None:
    folder = folder_of_links(images, FILES, temp / "images")
    with RedisServer(temp / "redis", free_ports(1)[0]) as broker:
        modes: dict[str, Callable[[str, Path], float]] = {
            "served": served_throughput,
            "batch": batch_throughput,
            "stream": partial(stream_throughput, broker=broker),
        }
        rates: dict[str, list[float]] = {name: [] for name in modes}
        served_throughput(model, folder)  # warms the JVM
        for _ in range(ROUNDS):
            for name in random.sample(list(modes), len(modes)):
                rates[name].append(modes[name](model, folder))
    for name, each in rates.items():
        ratio = describe(paired_ratio(each, rates["served"]))
        print(f"{name:<7} {describe(mean_interval(each))} images/s, {ratio} of served")


def memory(images: Path, model: str, temp: Path) -> None:
    for count in (2_000, 20_000):
        began, peak = time.monotonic(), 0.0
        job = start_batch(model, folder_of_links(images, count, temp / str(count)))
        while job.poll() is None:
            workers = [each.pid for each in psutil.Process(job.pid).children(recursive=True)]
            peak = max(peak, memory_mib([job.pid, *workers]))
            time.sleep(0.5)
        seconds = time.monotonic() - began
        print(f"{count:,} files: peak {peak:,.0f} MiB, {seconds:.1f} s in all")
        print(job.communicate()[0], end="", flush=True)


def main(what: str, images: str, model: str = "resnet18") -> None:
    with tempfile.TemporaryDirectory() as temp:
        {"speed": speed, "memory": memory}[what](Path(images), model, Path(temp))


if __name__ == "__main__":
    main(*sys.argv[1:])
