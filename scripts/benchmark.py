"""servekit's resnet18 against stock TorchServe, as ratios from one run.

    make archive .venv/.dev-installed
    .venv/bin/python scripts/benchmark.py PHOTOS_DIR [MORE_DIRS...]

docs/performance.md gives the method. Run nothing else on the machine meanwhile.
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import timm
import torch
from PIL import Image
from scipy import stats

from servekit.archive import Archive
from servekit.build.labels import imagenet_labels
from servekit.offline.accuracy import paired_difference
from servekit.offline.dataset import image_files, read_dataset
from servekit.project import Project
from servekit.runtime.cores import available_cores
from servekit.server.process import Server
from servekit.server.readiness import wait_until_ready
from servekit.server.settings import Settings

MODEL = "resnet18"
WEIGHTS = "hf-hub:timm/resnet18.a1_in1k"
CONNECTIONS = 100
STOCK_BATCH_SIZES = (1, 4, 16)
STOCK_MODEL_FILE = """
from timm.models.resnet import BasicBlock, ResNet

class ResNet18(ResNet):
    def __init__(self):
        super().__init__(BasicBlock, (2, 2, 2, 2))
"""


class Run(NamedTuple):
    images_per_second: float
    median_ms: float


def build_stock(model: torch.nn.Module, batch_size: int, folder: Path) -> Path:
    """TorchServe's image_classifier on the eager fp32 model; serve gives it one thread a worker."""
    folder.mkdir()
    torch.save(model.state_dict(), folder / "weights.pth")
    (folder / "model.py").write_text(STOCK_MODEL_FILE)
    (folder / "index_to_name.json").write_text(json.dumps(dict(enumerate(imagenet_labels()))))
    settings = {"batchSize": batch_size, "maxBatchDelay": 2, "jobQueueSize": 256}
    (folder / "config.yaml").write_text(json.dumps(settings))
    (folder / "temp").mkdir()
    arguments = (
        f"--model-name {MODEL} --version 1 --handler image_classifier --model-file model.py "
        "--serialized-file weights.pth --extra-files index_to_name.json --config-file config.yaml"
    )
    subprocess.run(
        [sys.executable, "-Wignore", "-m", "model_archiver.model_packaging", *arguments.split()],
        cwd=folder,
        env={"TMPDIR": str(folder / "temp")},
        check=True,
    )
    return folder / f"{MODEL}.mar"


@contextmanager
def serving(archive: Path) -> Iterator[Server]:
    """A private server on free ports, with this project's config.properties."""
    settings = Settings.read(Project().config)
    with ExitStack() as sockets:
        for listener in ("inference", "management", "metrics"):
            port = sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            settings.properties[f"{listener}_address"] = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as root:
        server = Server.start(Project(Path(root)), [Archive.read(archive)], settings)
        try:
            wait_until_ready(server)
            yield server
        finally:
            server.stop()


def load(server: Server, images: Sequence[bytes], connections: int, seconds: float) -> Run:
    """Closed loop. Requests in flight at the end are waited for, and they and their time count."""
    head = f"POST /predictions/{MODEL} HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    upcoming = itertools.cycle(images)
    latencies = []

    async def user(deadline: float) -> None:
        port = urlsplit(server.state.inference_url).port
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < deadline:
            image = next(upcoming)
            writer.write((head % len(image)).encode())
            writer.write(image)
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(headers.partition(b"content-length:")[2].split()[0])
            reply = json.loads(await reader.readexactly(length))
            if headers.split()[1] != b"200" or len(reply.get("predictions", reply)) < 4:
                sys.exit(f"A request failed, so the run is void: {reply}")
            latencies.append(time.perf_counter() - sent)
        writer.close()

    async def everyone() -> float:
        start = time.perf_counter()
        users = asyncio.gather(*(user(start + seconds) for _ in range(connections)))
        await asyncio.wait_for(users, seconds + 120)
        return time.perf_counter() - start

    elapsed = asyncio.run(everyone())
    return Run(len(latencies) / elapsed, statistics.median(latencies) * 1000)


def in_turns(
    servers: Sequence[Server], rounds: int, run: Callable[[Server], float]
) -> list[list[float]]:
    """Each server's results over rounds of random order, after a warm-up round that is dropped."""
    results: list[list[float]] = [[] for _ in servers]
    for _ in range(rounds + 1):
        for index in random.sample(range(len(servers)), len(servers)):
            results[index].append(run(servers[index]))
    return [values[1:] for values in results]


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    mean = statistics.mean(values)
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return mean, mean - margin, mean + margin


def compare(
    title: str,
    ours: Server,
    stocks: dict[int, Server],
    best: Callable[..., int],
    rounds: int,
    run: Callable[[Server], float],
) -> None:
    """Pick stock's best setting on runs of their own, then measure it afresh against ours."""
    screened = dict(zip(stocks, in_turns(list(stocks.values()), 1, run), strict=True))
    batch_size = best(screened, key=lambda size: statistics.mean(screened[size]))
    our_values, stock_values = in_turns([ours, stocks[batch_size]], rounds, run)
    logs = [math.log(a / b) for a, b in zip(our_values, stock_values, strict=True)]
    print(title)
    print("  servekit        {:.1f} ({:.1f} to {:.1f})".format(*interval(our_values)))
    print(
        "  stock, batch {:<2} {:.1f} ({:.1f} to {:.1f})".format(batch_size, *interval(stock_values))
    )
    print("  ratio           {:.2f} ({:.2f} to {:.2f})".format(*map(math.exp, interval(logs))))


def compare_accuracy(server: Server, model: torch.nn.Module, folder: Path) -> None:
    examples = read_dataset(folder, imagenet_labels())
    if not examples[0].classes:
        return
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    served, fp32 = [], []
    for path, classes in examples:
        reply = server.client.predict(MODEL, path.read_bytes())
        served.append(reply["predictions"][0]["index"] in classes)
        with torch.inference_mode(), Image.open(path) as image:
            fp32.append(int(model(transform(image.convert("RGB"))[None]).argmax()) in classes)
    print(f"{folder.name}: top-1 on {len(examples)} images")
    print(f"  served {statistics.mean(served):.2%}, timm in fp32 {statistics.mean(fp32):.2%}")
    print(f"  paired difference {paired_difference(served, fp32).as_points()}")


def rgb_images(folder: Path) -> list[bytes]:
    """One greyscale file would fail its whole batch on the stock handler."""
    return [path.read_bytes() for path in image_files(folder) if Image.open(path).mode == "RGB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    model = timm.create_model(WEIGHTS, pretrained=True).eval()
    print(f"{available_cores()} cores; means of {arguments.rounds} rounds, with 95% intervals")

    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(serving(Project().archive_path(MODEL)))
        stocks = {
            size: stack.enter_context(serving(build_stock(model, size, work / str(size))))
            for size in STOCK_BATCH_SIZES
        }

        def measure(folder: Path) -> None:
            images = rgb_images(folder)
            compare(
                f"{folder.name}: images a second, {CONNECTIONS} connections",
                *(ours, stocks, max, arguments.rounds),
                lambda server: load(server, images, CONNECTIONS, arguments.seconds)[0],
            )
            compare(
                f"{folder.name}: median ms, one client",
                *(ours, {1: stocks[1]}, min, arguments.rounds),  # a batch only adds its delay
                lambda server: load(server, images, 1, arguments.seconds / 4)[1],
            )
            compare_accuracy(ours, model, folder)

        for folder in arguments.folders:
            measure(folder)


if __name__ == "__main__":
    main()
