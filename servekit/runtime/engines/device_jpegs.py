"""Decodes and resizes a batch of JPEGs on the GPU, with TorchCodec's nvJPEG."""

import io
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torchcodec.decoders import decode_jpeg
from torchvision.transforms.v2 import InterpolationMode, functional

from servekit.runtime.media import fitting
from servekit.runtime.record import Preprocess
from servekit.runtime.types import NDArray

_MAX_MEAN_ERROR = 3  # of 255; decoders interpolate colour in different ways


def decode_and_fit(
    joined: NDArray, lengths: NDArray, recipe: Preprocess, device: torch.device
) -> torch.Tensor:
    """Return uint8 NHWC pixels on the device. `joined` holds the files' bytes, end to end."""
    if recipe.channels == "grey" or recipe.interpolation not in ("bilinear", "bicubic"):
        raise RuntimeError("it needs colour, and bilinear or bicubic resizing")
    files = list(torch.split(torch.tensor(joined), lengths.tolist()))
    rows = []
    for image in decode_jpeg(files, device=device):
        resized, (x, y, width, height) = fitting.plan((image.shape[2], image.shape[1]), recipe)
        if (width, height) != (recipe.width, recipe.height):
            raise RuntimeError("it can't pad an image")
        mode = InterpolationMode(recipe.interpolation)
        image = functional.resize(image, resized[::-1], mode, antialias=True)
        rows.append(image[:, y : y + height, x : x + width])
    return torch.stack(rows).permute(0, 2, 3, 1)


def difference_from_cpu(example: NDArray, recipe: Preprocess, device: torch.device) -> str | None:
    """Compare with the CPU's decoding, for JPEGs of several kinds made from one image's pixels."""
    files = list(_trial_files(Image.fromarray(example)))
    joined, lengths = np.frombuffer(b"".join(files), np.uint8), np.array([*map(len, files)])
    ours = decode_and_fit(joined, lengths, recipe, device).cpu().numpy().astype(int)
    expected = np.stack([fitting.fit(Image.open(io.BytesIO(each)), recipe) for each in files])
    error = np.abs(ours - expected).mean(axis=(1, 2, 3)).max()
    return None if error <= _MAX_MEAN_ERROR else f"its pixels differ from the CPU's by {error:.1f}"


def _trial_files(image: Image.Image) -> Iterator[bytes]:
    for size, subsampling, is_progressive in (
        ((640, 480), "4:2:0", False),
        ((333, 501), "4:4:4", False),
        ((1001, 667), "4:2:2", True),
    ):
        file = io.BytesIO()
        image.resize(size).save(file, "JPEG", subsampling=subsampling, progressive=is_progressive)
        yield file.getvalue()
