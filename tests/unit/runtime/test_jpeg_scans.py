"""Skipping a JPEG's scans changes no pixel, and only a JPEG with every pixel is accepted."""

import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from servekit.runtime.errors import CorruptImage, UnsupportedImage
from servekit.runtime.media import images
from servekit.runtime.media.jpeg_scans import for_one_eighth
from tests.support import encoded

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (131, 203, 3), np.uint8))
DATA = encoded(NOISE, "JPEG", progressive=True)


def ours(data, side=4):
    return images.decode(images.open_image(data, 1), 1, side).image


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("quality", [10, 75, 95])
@pytest.mark.parametrize("restarts", [0, 3])
def test_the_pixels_are_those_of_the_whole_file(mode, subsampling, quality, restarts):
    settings = {"subsampling": subsampling, "quality": quality, "restart_marker_blocks": restarts}
    data = encoded(NOISE.convert(mode), "JPEG", progressive=True, **settings)
    assert len(for_one_eighth(data)) < len(data)
    for side, drafted in ((4, 16), (8, 32)):
        (whole := Image.open(io.BytesIO(data))).draft(None, (drafted, drafted))
        assert np.array_equal(ours(data, side), whole.convert("RGB"))


@given(st.integers(len(DATA) // 10, len(DATA) - 4))
def test_a_truncated_file_is_still_refused(length):
    with pytest.raises(CorruptImage):
        ours(DATA[:length])


@given(st.integers(0, 400), st.binary(max_size=4))
def test_damage_never_raises(place, junk):
    assert len(for_one_eighth(DATA[:place] + junk + DATA[place + len(junk) :])) <= len(DATA)


KINDS = {
    "baseline": encoded(NOISE, "JPEG"),
    "grey": encoded(NOISE.convert("L"), "JPEG"),
    "cmyk": encoded(NOISE.convert("CMYK"), "JPEG"),
    "restarts": encoded(NOISE, "JPEG", restart_marker_blocks=1),
    "progressive": DATA,
    "progressive with restarts": encoded(NOISE, "JPEG", progressive=True, restart_marker_rows=1),
    "flat grey": encoded(Image.new("RGB", NOISE.size, (128, 128, 128)), "JPEG"),
}
TRAILER = b"\0\0\1\x0ePanorama_Data" + np.random.default_rng(1).bytes(9000) + b"SEFT"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(500), TRAILER], ids=len)
@pytest.mark.parametrize("side", [None, 6])
def test_a_jpeg_with_every_pixel_needs_no_end_marker(kind, ending, side):
    assert np.array_equal(ours(KINDS[kind][:-2] + ending, side), ours(KINDS[kind], side))


@pytest.mark.parametrize("kind", KINDS)
def test_a_jpeg_that_is_cut_at_any_marker_is_refused(kind):
    data = KINDS[kind]
    markers = [found.start() for found in re.finditer(rb"\xff[^\0]", data[:-2])]
    for length in {*markers[1:30], *markers[-10:], len(data) - 60} - {0}:
        with pytest.raises((CorruptImage, UnsupportedImage)):
            ours(data[:length], None)


@pytest.mark.parametrize("kind", ["baseline", "grey", "cmyk", "restarts"])
@pytest.mark.parametrize("ending", [b"\xff\xd9", b"\xff\xd9" + TRAILER], ids=len)
def test_an_end_marker_does_not_hide_missing_rows(kind, ending):
    with pytest.raises(CorruptImage, match="before its last rows"):
        ours(KINDS[kind][: len(KINDS[kind]) // 2] + ending)
