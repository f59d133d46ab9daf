"""Measure what frames=auto finds in a clip, and what a clip costs, on one core.

    python -m loadtests.benchmarks.frames finding PHOTOS [CLIPS [FIRST_SEED]]
    python -m loadtests.benchmarks.frames cost PHOTOS

Run this in a project with resnet18 built. `cost` needs the ffmpeg program.
"""

import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import servekit
from loadtests.benchmarks import drawn_clips
from loadtests.benchmarks.offline import describe
from servekit.bench.analysis.stats import paired_ratio
from servekit.common.answering import Item
from servekit.common.input_files import image_files
from servekit.common.intervals import proportion
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.memory import memory_mib
from servekit.common.project import Project
from servekit.runtime.clock import Clock
from servekit.runtime.media.video import Video
from servekit.runtime.record import Limits

SMALL, HD = (640, 360), (1280, 720)
SURE, ROUNDS = 0.5, 5


def finding(photos: list[Path], scratch: Path, clips: str = "300", first: str = "1000") -> None:
    """A brief photo is found if its label is some frame's best, with a score of 0.5."""
    hits, possible, read, total = {"auto": 0, "one a second": 0}, 0, 0, 0
    with servekit.load(Project().archive_path("resnet18")) as model:
        for seed in range(int(first), int(first) + int(clips)):
            script = drawn_clips.script(seed, photos, seconds=6)
            clip = drawn_clips.write_video(
                scratch / "a.mp4", drawn_clips.draw(script, SMALL), SMALL
            )
            with closing(Video(clip, Limits(), Clock())) as video:
                images = [each.image for each in video.shots("all", 1) if each]
            # Only in these frames can reading every frame find the photo.
            shown = model.predict_many(images[script.shown.start : script.shown.stop])
            best = max((each["predictions"][0] for each in shown), key=lambda e: e["score"])
            auto = model.predict(clip)["frames"]
            read, total = read + len(auto), total + len(images)
            if best["score"] >= SURE:
                possible += 1
                hits["auto"] += (is_found := _has(auto, best["label"]))
                regular = model.predict_many(images[:: drawn_clips.RATE])
                hits["one a second"] += _has(list(regular), best["label"])
                if not is_found:  # a frame of the photo may have been read, and scored lower
                    frames = [each["frame"] for each in auto]
                    print(f"Seed {seed} has {best} in {script.shown}, and auto read {frames}.")
    print(f"Reading every frame finds {possible} brief photos in {clips} clips. Of those,")
    for name, count in hits.items():
        print(f"  {name} finds {count}: {proportion(count, possible).describe('.1%')}")
    print(f"auto reads {read / total:.1%} of the frames.")


def _has(frames: list[Any], label: str) -> bool:
    bests = (each["predictions"][0] for each in frames)
    return any(each["label"] == label and each["score"] >= SURE for each in bests)


def cost(photos: list[Path], scratch: Path) -> None:
    short, long = scratch / "short.mp4", scratch / "long.mp4"
    drawn_clips.write_video(
        short, drawn_clips.draw(drawn_clips.script(0, photos, 30), HD), HD, "medium"
    )
    ffmpeg = ["ffmpeg", "-v", "error"]
    subprocess.run([*ffmpeg, "-stream_loop", "9", "-i", short, "-c", "copy", long], check=True)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    decode = [*ffmpeg, "-threads", "1", "-i", str(short), "-f", "null", "-"]

    def choose() -> None:
        with closing(Video(short, Limits(), Clock())) as video:
            sum(1 for _ in video.shots("auto", 1))

    with servekit.load(Project().archive_path("resnet18")) as model:
        ways: dict[str, Callable[[], object]] = {
            "ffmpeg": lambda: subprocess.run(decode, check=True),
            "choosing": choose,
            "auto": lambda: model.predict(short),
            "all": lambda: model.predict(short, frames="all"),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name in random.sample(list(ways), len(ways)):
                times[name].append(_measure(ways[name], watches=False)[0])
        for top, bottom in (("choosing", "ffmpeg"), ("all", "auto")):
            print(
                f"Time of {top} over {bottom}: {describe(paired_ratio(times[top], times[bottom]))}"
            )
    with LoadedArchive(Project().archive_path("resnet18")) as loaded:
        for clip in (short, long):
            seconds, peak = _measure(
                partial(loaded.outcomes, [Item(b"", {}, video=clip)]), watches=True
            )
            size = clip.stat().st_size / 2**20
            print(f"{clip.name}, {size:.0f} MiB: {seconds:.1f} s, and {peak:.0f} MiB more memory")


def _measure(work: Callable[[], object], watches: bool) -> tuple[float, float]:
    """The seconds that some work takes, and the most MiB by which it grows these processes."""
    done, process = threading.Event(), psutil.Process()
    readings = [memory_mib([process.pid])]

    def watch() -> None:
        while watches and not done.wait(0.25):
            readings.append(memory_mib([process.pid, *(e.pid for e in process.children())]))

    (watcher := threading.Thread(target=watch)).start()
    began = time.perf_counter()
    work()
    seconds = time.perf_counter() - began
    done.set()
    watcher.join()
    return seconds, max(readings) - readings[0]


if __name__ == "__main__":
    measures: dict[str, Callable[..., None]] = {"finding": finding, "cost": cost}
    if len(sys.argv) < 3 or sys.argv[1] not in measures:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temp:
        measures[sys.argv[1]](image_files(Path(sys.argv[2])), Path(temp), *sys.argv[3:])
