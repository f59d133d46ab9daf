"""The model and the preprocessing that every rival shares. Only a model's process imports torch."""

import io
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from loadtests.study.servers.config import config
from loadtests.study.servers.simulation import SimulatedAccelerator
from servekit.runtime.engines import open_engine
from servekit.runtime.loader import read_record
from servekit.runtime.media import fitting, images
from servekit.runtime.record import LABELS_FILE, NETWORKS_DIR, NetworkRecord, Preprocess
from servekit.runtime.types import Json, NDArray

NETWORK = Path(NETWORKS_DIR, "model")
WEIGHTS_FILE = "weights.pth"
LOADED_PREFIX = "loaded-"  # each copy of the model writes a file of this prefix once loaded
_TOP_K = 5
_MEGAPIXELS = 120

Network = Callable[[NDArray], NDArray]


@cache
def network_record() -> NetworkRecord:
    return read_record(Path(config().unpacked)).networks["model"]


def recipe() -> Preprocess:
    preprocess = network_record().preprocess
    assert preprocess
    return preprocess


def prepare(data: bytes) -> NDArray:
    """Decode and resize a file to the network's uint8 input."""
    if config().same_decoding:
        header = images.open_image(data, _MEGAPIXELS)
        image = images.decode(header, _MEGAPIXELS, fitting.side_needed(recipe())).image
        return fitting.fit(image, recipe())
    return prepare_with_pillow(data, recipe())


def prepare_with_pillow(data: bytes, recipe: Preprocess) -> NDArray:
    """Decode in full, resize and crop the centre, as timm's and torchvision's transforms do."""
    image: Image.Image = Image.open(io.BytesIO(data))
    image = image if image.mode == "RGB" else image.convert("RGB")
    side = fitting.side_needed(recipe)
    width, height = (length * side // min(image.size) for length in image.size)
    image = image.resize((width, height), Image.Resampling[recipe.interpolation.upper()])
    left, top = round((width - recipe.width) / 2), round((height - recipe.height) / 2)
    return np.asarray(image.crop((left, top, left + recipe.width, top + recipe.height)))


def open_eager(architecture: str, weights: Path, recipe: Preprocess, device: str) -> Network:
    import timm
    import torch

    state = torch.load(weights)
    module = timm.create_model(architecture, num_classes=len(state["fc.bias"]))
    module.load_state_dict(state)
    module = module.eval().to(device)
    mean, std = (255 * torch.tensor(each, device=device) for each in (recipe.mean, recipe.std))

    def run(batch: NDArray) -> NDArray:
        with torch.inference_mode():
            pixels = (torch.tensor(batch, device=device) - mean) / std
            logits: NDArray = module(pixels.permute(0, 3, 1, 2).contiguous()).cpu().numpy()
        return logits

    return run


def open_network(streams: int = 1) -> Network:
    """The table's engine, warmed up. `streams` is how many threads will call it at once."""
    network = _open(streams)
    network(np.zeros((1, recipe().height, recipe().width, 3), np.uint8))
    tempfile.NamedTemporaryFile(prefix=LOADED_PREFIX, dir=config().scratch, delete=False).close()
    return network


def _open(streams: int) -> Network:
    settings, record = config(), network_record()
    folder = Path(settings.unpacked)
    if settings.engine == "simulated":
        return SimulatedAccelerator(len(read_labels(folder)))
    if settings.engine == "archive":
        engine = open_engine(folder / NETWORK, record, record.tuned, settings.threads, streams)
        return lambda batch: engine.run(batch)[0]
    import torch

    torch.set_num_threads(settings.threads)
    device = "cuda" if settings.engine == "cuda" else "cpu"
    return open_eager(settings.model, folder / WEIGHTS_FILE, recipe(), device)


def read_labels(unpacked: Path) -> list[str]:
    return (unpacked / NETWORK / LABELS_FILE).read_text(encoding="utf-8").splitlines()


class Classifier:
    def __init__(self, streams: int = 1) -> None:
        self._labels = read_labels(Path(config().unpacked))
        self._network = open_network(streams)

    def __call__(self, rows: Sequence[NDArray] | NDArray) -> list[Json]:
        return [self._result(logits) for logits in self._network(np.asarray(rows))]

    def _result(self, logits: NDArray) -> Json:
        scores = softmax(logits)
        best = np.argsort(-scores)[:_TOP_K]
        return {
            "predictions": [{"label": self._labels[n], "score": float(scores[n])} for n in best]
        }


def softmax(logits: NDArray) -> NDArray:
    weights: NDArray = np.exp(logits - logits.max())
    return weights / float(weights.sum())
