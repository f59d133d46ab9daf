"""What the rivals run: servekit's decoding and resizing, and each member's int8 engine."""

from pathlib import Path

import numpy as np

from loadtests.study.servers.model import NETWORK, read_labels, softmax
from servekit.runtime.engines import open_engine
from servekit.runtime.loader import read_record
from servekit.runtime.media import fitting, images
from servekit.runtime.record import Preprocess
from servekit.runtime.types import Json, NDArray

_MEGAPIXELS = 120


def recipe_of(unpacked: Path) -> Preprocess:
    recipe = read_record(unpacked).networks["model"].preprocess
    assert recipe
    return recipe


def prepare(data: bytes, recipe: Preprocess) -> NDArray:
    header = images.open_image(data, _MEGAPIXELS)
    image = images.decode(header, _MEGAPIXELS, fitting.side_needed(recipe)).image
    return fitting.fit(image, recipe)


class Member:
    def __init__(self, unpacked: Path, streams: int = 1) -> None:
        network = read_record(unpacked).networks["model"]
        self._engine = open_engine(unpacked / NETWORK, network, network.tuned, 1, streams)
        self._labels = read_labels(unpacked)

    def __call__(self, rows: list[NDArray]) -> list[Json]:
        return [self._result(softmax(each)) for each in self._engine.run(np.stack(rows))[0]]

    def _result(self, scores: NDArray) -> Json:
        best = np.argsort(-scores)
        return {
            "predictions": [{"label": self._labels[n], "score": float(scores[n])} for n in best]
        }
