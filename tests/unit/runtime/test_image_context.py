"""Which hooks get an ImageContext, and what it tells them."""

import json
from functools import wraps

import numpy as np
import pytest
from PIL import ExifTags, Image

from servekit.runtime import ImageHandler
from servekit.runtime.clock import Clock
from servekit.runtime.request import Request
from tests.support import encoded, plain
from tests.unit.runtime import pipeline_of
from tests.unit.runtime.toy_detector import SIDE, RedBox


def answers(handler, *files):
    replies = pipeline_of(handler).run([Request([file]) for file in files], Clock())
    return [json.loads(reply.body) for reply in replies]


def photo(size, box, file_format, is_sideways=False):
    """A file that a viewer shows at `size`, with a red `box`."""
    image, exif = Image.new("RGB", size, "white"), Image.Exif()
    image.paste("red", box)
    if is_sideways:
        image, exif[ExifTags.Base.Orientation] = image.rotate(90, expand=True), 6
    return encoded(image, file_format, exif=exif)


def test_a_detector_gives_boxes_in_each_images_own_pixels_in_one_batch(monkeypatch):
    cases = [
        # The size, the box, the format, whether it is stored sideways, and the decode scale.
        ((3201, 3603), (100, 900, 500, 1500), "JPEG", True, 1 / 8),
        ((300, 120), (200, 10, 290, 60), "PNG", False, 1),
        ((1740, 1660), (40, 40, 200, 300), "JPEG", False, 1 / 4),
        ((3201, 3203), (400, 100, 700, 300), "JPEG", True, 1 / 8),  # square once it is reduced
        ((90, 150), (10, 80, 40, 140), "JPEG", True, 1),
        ((200, 300), (20, 200, 80, 280), "TIFF", True, 1),
    ]
    batches, predict = [], RedBox.predict
    monkeypatch.setattr(RedBox, "predict", lambda s, b: batches.append(len(b)) or predict(s, b))
    files = [photo(*case[:4]) for case in cases]
    first, damaged, *others = answers(RedBox, files[0], files[0][:-2000], *files[1:])
    assert (batches, damaged["type"]) == ([len(cases)], "CorruptImage")
    for reply, (size, box, _, _, scale) in zip([first, *others], cases, strict=True):
        assert (reply["size"], reply["scale"]) == (list(size), scale)
        assert reply["box"] == pytest.approx(box, abs=1.5 * max(size) / SIDE)


def forwarding(method):
    return wraps(method)(lambda *args: method(*args))


def opaque(method):
    return lambda *args, **kwargs: method(*args, **kwargs)


class Base(ImageHandler):
    def preprocess(self, image):
        return np.zeros(1)

    def predict(self, batch):
        return batch

    def postprocess(self, output, options):
        return "base"


def with_postprocess(method):
    return type("Handler", (Base,), {"postprocess": method})


@pytest.mark.parametrize(
    ("method", "reply"),
    [
        (lambda self, output, options, digits=3: digits, 3),
        (lambda self, output, options, context="own": context, "own"),
        (lambda self, output, options, *args, **kwargs: [args, kwargs], [[], {}]),
        (lambda self, *context: len(context), 2),
        (forwarding(Base.postprocess), "base"),
        (opaque(Base.postprocess), "base"),
    ],
    ids=range(6),
)
def test_a_hook_that_requires_no_context_is_called_without_one(method, reply):
    assert answers(with_postprocess(method), plain("red")) == [reply]


@pytest.mark.parametrize(
    "method",
    [
        lambda self, output, options, context: context.original_size,
        lambda self, output, options, digits=3, *, context: context.original_size,
        staticmethod(lambda output, options, context: context.original_size),
        forwarding(lambda self, output, options, context: context.original_size),
    ],
    ids=["positional", "keyword", "static", "decorated"],
)
def test_a_hook_that_requires_a_context_gets_it(method):
    assert answers(with_postprocess(method), plain("red", (7, 5))) == [[7, 5]]


def test_a_subclass_may_take_the_context_in_one_hook_and_call_super():
    class Child(Base):
        def preprocess(self, image, context):
            return super().preprocess(image) + context.original_size[0]

        def postprocess(self, output, *args, **kwargs):
            return [output[0], super().postprocess(output, *args, **kwargs)]

    assert answers(Child, plain("red", (7, 5))) == [[7, "base"]]
