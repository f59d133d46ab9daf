"""Dropping a progressive JPEG's scans changes no pixel of its smallest decode."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from servekit.runtime.errors import CorruptImage
from servekit.runtime.media import images
from servekit.runtime.media.progressive import for_one_eighth
from tests.support import encoded

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (131, 203, 3), np.uint8))
DATA = encoded(NOISE, "JPEG", progressive=True)


def ours(data, side=16):
    return images.decode_reduced(images.open_image(data, 1), 1, side).image


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("quality", [10, 75, 95])
@pytest.mark.parametrize("restarts", [0, 3])
def test_the_pixels_are_those_of_the_whole_file(mode, subsampling, quality, restarts):
    settings = {"subsampling": subsampling, "quality": quality, "restart_marker_blocks": restarts}
    data = encoded(NOISE.convert(mode), "JPEG", progressive=True, **settings)
    assert len(for_one_eighth(data)) < len(data)
    for side in (16, 32):
        (whole := Image.open(io.BytesIO(data))).draft(None, (side, side))
        assert np.array_equal(ours(data, side), whole.convert("RGB"))


@given(st.integers(len(DATA) // 10, len(DATA) - 100))
def test_a_truncated_file_is_still_refused(length):
    with pytest.raises(CorruptImage):
        ours(DATA[:length])


@given(st.integers(0, 400), st.binary(max_size=4))
def test_damage_never_raises(place, junk):
    assert len(for_one_eighth(DATA[:place] + junk + DATA[place + len(junk) :])) <= len(DATA)
