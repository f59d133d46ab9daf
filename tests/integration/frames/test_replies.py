"""The merged reply of each task, in this process, in a batch and on a server."""

import io
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from servekit.runtime.errors import TooLarge
from tests.clips import animation, colours, video
from tests.detectors import define_finder, scene
from tests.front import Visitor
from tests.in_process import QuickFolder
from tests.support import code_blocks, plain, wait_for

# Waits on each blue frame, while the file `hold` exists.
PIXEL = """
import os, time
from servekit.runtime import BaseOptions, ImageHandler

class Pixel(ImageHandler):
    def preprocess(self, image):
        if image.getpixel((0, 0))[2] > 200 and os.path.exists("ROOT/hold"):
            print(os.getpid(), file=open("ROOT/held", "a"), flush=True)
            time.sleep(0.05)
        return [image.getpixel((0, 0))]

    def predict(self, batch):
        return batch

    def postprocess(self, row, options):
        return {"flags": [name for name, level in zip("rgb", row[0]) if level > 100]}
"""
PIPELINE = """
handler: pipeline
steps:
  colour: {model: colours}
  found: {model: finder}
  each: {model: colours, crops: found, when: {step: found, label: blue}, options: {top_k: 1}}
flags:
  boxed: {step: found, label: blue}
"""
BRIEF = colours(("red", 30), ("blue", 1), ("red", 19))
SLIDES = colours(("red", 1), ("blue", 1), ("lime", 1))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("frames"))
    folder.define_colours()
    folder.define_colours("vectors", {"labels": None}, handler="embedder")
    define_finder(folder)
    pixel = PIXEL.replace("ROOT", str(folder.root))
    (hook,) = code_blocks("docs/frames.md", "python")
    folder.write("handlers/pixel.py", pixel)
    folder.write("handlers/merging.py", pixel + "\n    ".join(["", *hook.splitlines()]))
    folder.define("pixel", handler="pixel", workers=1, batchSize=2)
    folder.define("merging", handler="merging", limits={"frames": 2, "seconds": 3})
    folder.write("models/all.yaml", PIPELINE)
    for name in ("colours", "vectors", "finder", "pixel", "merging", "all"):
        folder.build(name)
    video(folder.root / "brief.mp4", BRIEF)
    return folder


def answer(project, name, data, **options):
    with project.load(name) as model:
        return model.answer([data], **options)[0]


def brief(project):
    return (project.root / "brief.mp4").read_bytes()


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
def test_a_label_has_its_highest_score_and_where_it_was_seen(project, kind):
    data = animation(SLIDES, kind, duration=40)
    with project.load("colours") as model:
        (reply,), (first,) = model.answer([data]), model.answer([data], frames="first")
    assert [e["predictions"][0]["label"] for e in reply["frames"]] == ["red", "blue", "green"]
    (blue,) = [each for each in reply["predictions"] if each["label"] == "blue"]
    seconds = None if kind in ("TIFF", "HEIF") else 0.04
    assert blue == reply["frames"][1]["predictions"][0] | {"frame": 1, "seconds": seconds}
    assert (list(first), first["predictions"][0]["label"]) == (["predictions"], "red")


def test_a_photos_further_pictures_are_no_frames(project):
    thumbnailed = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (256, 256), "red")).save(thumbnailed)
    with project.load("colours") as model:
        replies = model.answer([animation(SLIDES, "MPO"), thumbnailed.getvalue(), plain("red")])
    assert [list(each) for each in replies] == [["predictions"]] * 3


def test_the_stock_format_gains_no_keys(project):
    reply = answer(project, "colours", brief(project), reply_format="stock", top_k=2)
    assert set(reply) == {"red", "blue"}


def test_a_vector_is_the_mean_by_time(project):
    reply = answer(project, "vectors", animation(SLIDES, duration=[100, 300, 600]))
    mean = np.array([1, 3, 6]) @ [each["embedding"] for each in reply["frames"]]
    assert reply["embedding"] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-6)


def test_boxes_flags_and_crops_come_from_every_frame(project):
    scenes = [
        scene((480, 300), red=(40, 40, 200, 200)),
        scene((480, 300), blue=(300, 100, 460, 260)),
    ]
    data = animation([*scenes, scene((480, 300))], "PNG", duration=[500, 20, 2000])
    found, verdict = answer(project, "finder", data), answer(project, "all", data)
    assert [(e["label"], e["seconds"]) for e in found["detections"]] == [("red", 0), ("blue", 0.5)]
    assert verdict["steps"]["found"]["detections"] == found["detections"]
    assert [verdict["flags"], *(e["flags"] for e in verdict["frames"])] == [
        ["boxed"],
        [],
        ["boxed"],
        [],
    ]
    assert [each and each["predictions"][0]["label"] for each in verdict["steps"]["each"]] == [
        None,
        "blue",
    ]


def test_a_users_handler_merges_with_its_hook_or_else_gives_the_longest_frame(project):
    data = animation(SLIDES[:2], duration=[100, 300])
    assert answer(project, "pixel", data)["flags"] == ["b"]
    assert answer(project, "merging", data)["flags"] == ["b", "r"]


def test_frames_past_the_limit_are_named(project):
    (warning,) = answer(project, "merging", brief(project))["warnings"]
    assert (warning["from_frame"], warning["from_seconds"]) == (31, 1.24)
    assert "limits.frames is 2" in warning["message"]


def test_batch_takes_a_video_past_every_limit(project):
    (project.root / "long").mkdir()
    data = video(project.root / "long/a.MOV", BRIEF * 3)
    assert isinstance(answer(project, "merging", data), TooLarge)
    project.call("batch", "merging", "long", "--out", "long.jsonl", "--workers", 1)
    result = json.loads((project.root / "long.jsonl").read_text())["result"]
    assert [each["frame"] for each in result["frames"]] == [0, 30, 31, 80, 81, 130, 131]


@pytest.fixture(scope="module")
def visitor(project):
    with project.serving("pixel", "colours", "all"):
        yield Visitor(project)


def test_predict_says_when_and_draws_the_frames(project, visitor):
    printed = project.call("predict", "colours", "brief.mp4", "--draw", "drawn").stdout
    assert "blue  at 1.20 s (frame 30)" in printed
    strip = Image.open(project.root / "drawn/brief.frames.boxes.png")
    assert [np.argmax(strip.getpixel((20 + 221 * n, 20))) for n in range(3)] == [0, 2, 0]
    served = visitor.http.post("/predictions/all", files={"data": brief(project)}).json()
    assert served == answer(project, "all", brief(project))


def test_the_page_shows_the_frames(project, visitor, browser):
    page = browser.new_page()
    page.goto(f"{visitor.url}/ui")
    page.get_by_label("colours").check()
    page.set_input_files("#file", project.root / "brief.mp4")
    expect(page.locator(".strip figcaption")).to_have_text(["0.00 s", "1.20 s", "1.24 s"])
    expect(page.locator(".strip img")).to_have_count(3)
    expect(page.get_by_text("blue, at 1.20 s")).to_be_visible()


def test_photos_pass_a_clip_on_its_only_worker_and_a_killed_worker_loses_neither(project, visitor):
    data, held = video(project.root / "blue.mp4", colours(("blue", 1000))), project.root / "held"
    hold = project.write("hold", "")

    def post(data):
        return visitor.http.post("/predictions/pixel?frames=all", content=data).json()

    with ThreadPoolExecutor(2) as pool:
        try:
            clips = [pool.submit(post, data) for _ in range(2)]
            wait_for(held.exists)
            assert [post(plain("red")) for _ in range(5)] == [{"flags": ["r"]}] * 5
            os.kill(int(held.read_text().split()[0]), signal.SIGKILL)
            assert post(plain("red")) == {"flags": ["r"]}
            assert not any(each.done() for each in clips)
        finally:
            hold.unlink()
        assert [len(each.result()["frames"]) for each in clips] == [1000] * 2
