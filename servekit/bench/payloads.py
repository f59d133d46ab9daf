"""The request bodies of a run, made before it starts so that they cost it nothing."""

import math
import random
import uuid
from typing import NamedTuple

from servekit.bench.plan import Target
from servekit.build.samples import SAMPLE_FILES, sample
from servekit.offline.dataset import IMAGE_SUFFIXES, image_files

_MAX_BYTES = 256 * 2**20


class Payload(NamedTuple):
    body: bytes
    content_type: str
    files: int


def read_images(target: Target, seed: int = 0) -> list[bytes]:
    """In a seeded order, and only as many as fit in memory."""
    rng = random.Random(seed)
    if target.images is None:
        names = [name for name in SAMPLE_FILES if ("receipt" in name) == (target.reply == "ocr")]
        return [sample(name) for name in rng.sample(names, len(names))]
    if target.images.is_file():
        return [target.images.read_bytes()]
    documents = {".pdf"} if target.reply == "ocr" else set()
    paths = image_files(target.images, IMAGE_SUFFIXES | documents)
    images, size = [], 0
    for path in rng.sample(paths, len(paths)):
        images.append(path.read_bytes())
        if (size := size + len(images[-1])) > _MAX_BYTES:
            break
    return images


def make_payloads(images: list[bytes], files: int) -> list[Payload]:
    if files == 1:
        return [Payload(image, "application/octet-stream", 1) for image in images]
    starts = range(0, files * math.ceil(len(images) / files), files)
    return [_form([images[(s + n) % len(images)] for n in range(files)]) for s in starts]


def _form(images: list[bytes]) -> Payload:
    boundary = uuid.uuid4().hex
    head = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="data"; filename="image"\r\n'
        "Content-Type: application/octet-stream\r\n\r\n"
    ).encode()
    body = b"".join(head + image + b"\r\n" for image in images) + f"--{boundary}--\r\n".encode()
    return Payload(body, f"multipart/form-data; boundary={boundary}", len(images))
