"""Which frames `auto` reads, and how an animation's frames are composed."""

import base64
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw

from loadtests.benchmarks import drawn_clips
from servekit.common.samples import PHOTO_FILES, sample
from servekit.runtime.errors import TooLarge
from tests.clips import animation, colours, read, video

SIZE = (320, 180)
# Gives each composed frame over white, as Chromium's own decoder shows it.
IN_BROWSER = """async ([text, type]) => {
  const data = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  const decoder = new ImageDecoder({data, type});
  await decoder.tracks.ready;
  await decoder.completed;
  const frames = [];
  for (let frameIndex = 0; frameIndex < decoder.tracks.selectedTrack.frameCount; frameIndex++) {
    const {image} = await decoder.decode({frameIndex});
    const canvas = new OffscreenCanvas(image.displayWidth, image.displayHeight).getContext("2d");
    canvas.fillStyle = "white";
    canvas.fillRect(0, 0, 999, 999);
    canvas.drawImage(image, 0, 0);
    frames.push([...canvas.getImageData(0, 0, image.displayWidth, image.displayHeight).data]);
  }
  return frames;
}"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name in PHOTO_FILES:
        (folder / name).write_bytes(sample(name))
    return sorted(folder.iterdir())


def numbers(data, **settings):
    return [each.number for each in read(data, "auto", **settings)[1]]


def test_a_brief_photo_is_read_among_pans_fades_and_noise_and_most_frames_are_not(photos, tmp_path):
    count = 0
    for seed in range(10):
        script = drawn_clips.script(seed, photos, seconds=4)
        path = drawn_clips.write_video(tmp_path / "a.mp4", drawn_clips.draw(script, SIZE), SIZE)
        chosen = numbers(path.read_bytes())
        assert set(chosen) & set(range(script.shown.start - 1, script.shown.stop + 1)), seed
        count += len(chosen)
    assert count < 0.15 * 10 * script.frames


def test_a_still_picture_is_read_once_and_a_moving_one_in_each_interval(photos, tmp_path):
    photo, noise = (
        np.asarray(Image.open(photos[0]).convert("RGB").resize((600, 400))),
        np.random.default_rng(0),
    )
    grainy = [
        (photo[:360] + noise.normal(0, 4, (360, 600, 3))).clip(0, 255).astype(np.uint8)
        for _ in range(60)
    ]
    assert numbers(video(tmp_path / "still.mp4", grainy)) == [0]
    moving = video(tmp_path / "pan.mp4", [photo[:200, n // 2 : n // 2 + 300] for n in range(80)])
    assert max(np.diff([*numbers(moving, interval=0.4), 80])) <= 10


@pytest.mark.parametrize("speed", [0, 2])
def test_a_caption_in_one_frame_is_read(photos, tmp_path, speed):
    photo = Image.open(photos[0]).convert("RGB").resize((900, 600))
    frames = [photo.crop((speed * n, 0, speed * n + 640, 360)) for n in range(20)]
    ImageDraw.Draw(frames[13]).text(
        (300, 300), "555 0199", "white", font_size=22, stroke_width=1, stroke_fill="black"
    )
    assert 13 in numbers(video(tmp_path / "a.mp4", frames))


def test_each_changed_digit_of_a_banner_is_read():
    frames = colours(("white", 4), size=(728, 90))
    for frame, digit in zip(frames, "3863", strict=True):
        ImageDraw.Draw(frame).text((20, 30), f"Call 555 01{digit}9", "black", font_size=18)
    assert numbers(animation(frames, duration=300)) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_frames_are_composed_as_a_browser_does_it(browser, kind):
    rng, page = random.Random(kind), browser.new_page()
    page.route("**/*", lambda route: route.fulfill(body=""))
    page.goto("http://localhost/")  # the decoder needs a secure context
    for _ in range(6):
        frames = [Image.new("RGBA", (24, 16)) for _ in range(5)]
        for frame in frames:
            left, top = rng.randrange(14), rng.randrange(8)
            colour = (
                *(rng.randrange(150) for _ in "rgb"),
                255 if kind == "GIF" else rng.choice([255, 120]),
            )
            ImageDraw.Draw(frame).ellipse((left, top, left + 9, top + 7), colour)
        settings = {
            "GIF": {"disposal": [rng.choice([1, 2, 3]) for _ in frames]},
            "PNG": {
                "disposal": [rng.randrange(3) for _ in frames],
                "blend": [rng.randrange(2) for _ in frames],
            },
            "WEBP": {"lossless": True},
        }
        data = animation(frames, kind, duration=50, **settings[kind])
        shown = page.evaluate(
            IN_BROWSER, [base64.b64encode(data).decode(), f"image/{kind.lower()}"]
        )
        ours = np.stack([np.asarray(each.image, int) for each in read(data)[1]])
        assert np.abs(ours - np.reshape(shown, (-1, 16, 24, 4))[..., :3]).max() <= 3


def test_an_animation_is_timed_as_a_browser_does_and_keeps_its_limits():
    frames = colours(("red", 1), ("blue", 1), ("green", 1), ("red", 1))
    data = animation(frames, duration=[0, 20, 3000, 600_000])
    assert [each.seconds for each in read(data, seconds=4)[1]] == pytest.approx(
        [0, 0.1, 0.12, 3.12]
    )
    with pytest.raises(TooLarge, match=r"limits\.seconds"):
        read(data, seconds=3)
    with pytest.raises(TooLarge, match="megapixels together"):
        read(animation(frames[:3] * 20), megapixels=64 * 48 / 1e6)


@pytest.mark.parametrize("kind", ["GIF", "PNG"])
def test_an_animation_that_ends_early_says_so(kind):
    noise = np.random.default_rng(0).integers(0, 256, (4, 60, 60, 3), np.uint8)
    data = animation([Image.fromarray(each) for each in noise], kind, duration=100)
    clip, shots = read(data[: len(data) * 6 // 10])
    assert ([each.number for each in shots], clip.unread[0].from_frame) == ([0, 1], 2)
