import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from handlers.detector.fitting import Fitter
from handlers.detector.layouts import Found, Layout, suppress_overlaps
from servekit.runtime import HandlerError

sides = st.integers(1, 600)


def fitter(mode, shape, **keys):
    return Fitter(mode, [shape], "bilinear", [0, 0, 0], **keys)


@pytest.mark.parametrize("mode", ["stretch", "letterbox", "inside", "shorter side", "own"])
@given(sides, sides, st.booleans(), st.sampled_from([None, 16]))
def test_the_window_is_exactly_where_the_image_lies(mode, width, height, antialias, multiple):
    shape = [80, 96] if mode == "own" else [96, 80]
    fitting = fitter(mode, shape, antialias=antialias, multiple=multiple)
    pixels, (left, top, across, down) = fitting.fit(Image.new("RGB", (width, height), "white"))
    assert pixels[top : top + down, left : left + across].min() == 255
    assert np.count_nonzero(pixels[..., 0]) == across * down
    if mode == "stretch" or (mode == "letterbox" and not multiple):
        assert list(pixels.shape[1::-1]) == shape
    if mode != "stretch" and min(across, down) > 20 and not (mode == "shorter side" and multiple):
        assert across / down == pytest.approx(width / height, rel=0.06)


@given(st.integers(200, 9000), st.integers(200, 9000))
def test_sizes_are_those_of_transformers(width, height):
    from transformers.image_transforms import get_size_with_aspect_ratio
    from transformers.image_utils import get_image_size_for_max_height_width

    by_side = fitter("shorter side", [1333, 800])._resized((width, height))
    assert by_side[::-1] == get_size_with_aspect_ratio((height, width), 800, 1333)
    inside = fitter("inside", [640, 480])._resized((width, height))
    assert inside[::-1] == get_image_size_for_max_height_width((height, width), 480, 640)


@given(sides, sides)
def test_without_antialiasing_the_pixels_are_those_that_torch_picks(width, height):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    pixels, _ = fitter("stretch", [64, 48], antialias=False).fit(Image.fromarray(noise))
    given = torch.tensor(noise).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(given, (48, 64), mode="bilinear")[0]
    assert np.abs(pixels - expected.permute(1, 2, 0).numpy()).max() < 1.1


@given(st.integers(0, 1000), st.integers(0, 60))
def test_duplicates_are_those_that_torchvision_drops(seed, count):
    rng = np.random.default_rng(seed)
    corners, classes = rng.uniform(0, 30, (count, 2)), rng.integers(0, 3, count)
    boxes, scores = (
        np.c_[corners, corners + rng.uniform(5, 30, (count, 2))],
        np.linspace(1, 0.1, count),
    )
    expected = torchvision.ops.batched_nms(*map(torch.tensor, (boxes, scores, classes)), 0.4)
    kept = suppress_overlaps(Found(boxes, scores, classes), 0.4)
    assert kept.scores.tolist() == scores[expected.tolist()].tolist()


def test_outputs_that_are_not_numbers_are_no_empty_answer():
    with pytest.raises(ValueError, match="not a number"):
        Layout("final").decode((np.full((3, 6), np.nan),), (9, 9), 2)


@pytest.mark.parametrize(
    "row", [[1, 1, 9, 9, 3.5, 0], [1, 1, 9, 9, 0.5, 2], [1, 1, 9, 9, 1, 0.7], [9, 9, 4, 4, 0.5, 0]]
)
def test_rows_that_the_build_never_saw_are_checked(row):
    with pytest.raises(HandlerError, match="does not hold"):
        Layout("final", unit=None).decode((np.array([row]),), (32, 32), 2)
