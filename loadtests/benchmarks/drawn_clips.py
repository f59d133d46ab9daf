"""Seeded clips of photos, with pans, zooms, fades and noise, in which one photo shows briefly."""

import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from PIL import Image, ImageOps

from servekit.runtime.types import NDArray

RATE = 30  # frames a second
Size = tuple[int, int]


class Script(NamedTuple):
    seed: int
    frames: int
    photos: Sequence[Path]
    brief: Path  # the photo that shows only in `shown`
    shown: range


def script(seed: int, photos: Sequence[Path], seconds: float) -> Script:
    rng, frames = random.Random(seed), round(seconds * RATE)
    brief, *others = rng.sample(list(photos), min(len(photos), 200))
    start = rng.randrange(10, frames - 25)
    return Script(seed, frames, others, brief, range(start, start + rng.randint(1, 10)))


def draw(plan: Script, size: Size) -> Iterator[NDArray]:
    """The brief photo is cut in, or dissolves in and out over up to eight frames."""
    rng, noise = random.Random(plan.seed), np.random.default_rng(plan.seed)
    brief, ramp = _covering(plan.brief, size), rng.choice([0, 0, 2, 4, 8])
    grain = noise.normal(0, rng.choice([0, 2, 4, 8]), (2 * size[1], size[0], 3)).astype(np.int16)
    for number, frame in zip(range(plan.frames), _shots(rng, plan.photos, size), strict=False):
        distance = max(plan.shown.start - number, number - plan.shown[-1], 0)
        if (share := 1 - distance / (ramp + 1)) > 0:
            frame = cv2.addWeighted(brief, share, frame, 1 - share, 0)
        top = rng.randrange(size[1])
        yield cv2.add(frame, grain[top : top + size[1]], dtype=cv2.CV_8U)


def _shots(rng: random.Random, photos: Sequence[Path], size: Size) -> Iterator[NDArray]:
    """Shots of 1.5 to 5 s, joined by a cut, a dissolve or a fade through black."""
    last = None
    while True:
        photo = _covering(rng.choice(photos), (2 * size[0], 2 * size[1]))
        length, join = rng.randint(45, 150), rng.choice([0, 0, 10, 20]) if last is not None else 0
        views = [_view(rng) for _ in range(2)]
        views, is_black = views[:1] * 2 if rng.random() < 0.2 else views, rng.random() < 0.5
        for number in range(length):
            zoom, x, y = views[0] + (views[1] - views[0]) * number / length
            matrix = np.array([[zoom, 0, x * size[0]], [0, zoom, y * size[1]]])
            frame = cv2.warpAffine(
                photo, matrix, size, flags=cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
            )
            if number < join and last is not None:
                share = number / join
                new, old = (
                    (max(0, 2 * share - 1), max(0, 1 - 2 * share))
                    if is_black
                    else (share, 1 - share)
                )
                frame = cv2.addWeighted(frame, new, last, old, 0)
            yield frame
        last = frame


def _view(rng: random.Random) -> NDArray:
    zoom = rng.uniform(1, 1.6)
    return np.array([zoom, rng.uniform(0, 2 - zoom), rng.uniform(0, 2 - zoom)])


def _covering(path: Path, size: Size) -> NDArray:
    return np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), size))


def write_video(
    path: Path, frames: Iterable[NDArray], size: Size, preset: str = "veryfast"
) -> Path:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", Fraction(RATE), {"preset": preset})
        assert isinstance(stream, av.VideoStream)
        (stream.width, stream.height), stream.pix_fmt = size, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
    return path
