"""A pipeline's steps, conditions and errors, in this process and on a server."""

import io
import json
import time

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from playwright.sync_api import expect

from servekit.common.errors import UserError
from servekit.runtime.media import images
from tests.conftest import FRAGILE_HANDLER
from tests.detectors import define_finder, scene
from tests.in_process import QuickFolder
from tests.support import code_blocks, encoded, plain, wait_for

# Reads a page's size, and as many letters as its first pixel has blue.
READER = """
from servekit.runtime import DocumentHandler

class Reader(DocumentHandler):
    def read_page(self, page, options):
        return {"text": "a" * page.getpixel((0, 0))[2] + "!", "size": page.size}

    def combine(self, pages, options):
        return pages[0]
"""
PIPELINE = """
handler: crowds
steps:
  colour: {model: colours, options: {top_k: 1}}
  people: {model: finder}
  each: {model: colours, crops: people, options: {top_k: 1}}
  plates: {model: reader, crops: people, when: {step: people, label: blue}}
  risky: {model: fragile, when: {step: colour, max_score: 0.5}}
flags:
  greenish: {step: colour, label: green, min_score: 0.2}
  mixed: {all: [{step: each, label: red}, {any: [{step: each, label: blue}]}]}
  long: {step: plates, matches: 'a{200}'}
limits: {crops: 3}
workers: 1
batchSize: 4
"""
BOXES = {"red": (40, 40, 200, 200), "blue": (300, 100, 460, 260)}
SCENE = encoded(scene((480, 300), **BOXES))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("steps"))
    folder.define_colours()
    folder.define_colours("vectors", {"labels": None}, handler="embedder")
    define_finder(folder)
    for name, code in {"reader": READER, "fragile": FRAGILE_HANDLER}.items():
        folder.write(f"handlers/{name}.py", code)
        folder.define(name, handler=name)
    folder.write("handlers/crowds.py", code_blocks("docs/pipelines.md", "python")[0])
    folder.write("models/verdict.yaml", PIPELINE)
    folder.write("models/plain.yaml", PIPELINE.replace("crowds", "pipeline"))
    for name in ("colours", "finder", "verdict", "plain"):
        folder.build(name)
    return folder


@pytest.fixture(scope="module")
def model(project):
    with project.load("verdict") as loaded:
        yield loaded


def test_each_step_gives_what_its_model_gives_alone(project, model):
    (reply,) = model.answer([SCENE])
    with project.load("finder") as finder, project.load("colours") as colours:
        assert [reply["steps"]["people"]] == finder.answer([SCENE])
        assert [reply["steps"]["colour"]] == colours.answer([SCENE], top_k=1)
        boxes = [each["box"] for each in reply["steps"]["people"]["detections"]]
        crops = [encoded(Image.open(io.BytesIO(SCENE)).crop(box)) for box in boxes]
        assert reply["steps"]["each"] == colours.answer(crops, top_k=1)
    assert len(crops) == 2
    assert "mixed" in reply["flags"]


def test_a_condition_sees_a_score_that_top_k_hides_and_a_skipped_step_is_null(model):
    (reply,) = model.answer([plain((200, 180, 0))])
    assert [each["label"] for each in reply["steps"]["colour"]["predictions"]] == ["red"]
    assert reply["flags"] == ["greenish"]
    assert [reply["steps"][name] for name in ("each", "plates", "risky")] == [[], None, None]


def test_crops_come_from_the_upright_image_at_its_full_size_in_one_decode(model, monkeypatch):
    (sideways := Image.Exif())[0x0112] = 6
    photo = scene((2400, 3200), blue=(600, 800, 1000, 1600)).rotate(90, expand=True)
    decodes, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *x, **k: decodes.append(x) or decode(*x, **k))
    (reply,) = model.answer([encoded(photo, "JPEG", exif=sideways)])
    assert reply["steps"]["plates"][0]["size"] == pytest.approx([400, 800], abs=70)
    assert reply["steps"]["each"][0]["predictions"][0]["label"] == "blue"
    assert len(decodes) == 1


def test_a_failed_step_fails_its_own_request_by_name(model):
    failed, refused, fine, cut = model.answer(
        [plain((1, 0, 0)), plain((3, 0, 0)), SCENE, SCENE[:99]]
    )
    assert (failed.status, refused.status, cut.status) == (500, 400, 400)
    assert str(refused).startswith("Step 'risky' failed: Too dark")
    assert "Step" not in str(cut)
    assert fine["flags"]


def test_the_verdict_in_python_and_the_limit_on_crops(model, monkeypatch):
    three = encoded(scene((480, 300), green=(220, 10, 280, 70), **BOXES))
    assert "crowd" in model.answer([three])[0]["flags"]
    monkeypatch.setattr(model.record.limits, "crops", 2)
    (error,) = model.answer([three])
    assert error.status == 413
    assert "'people' found 3 boxes, and the limit is 2" in str(error)


def test_a_request_chooses_steps_and_their_options(model):
    (reply,) = model.answer([SCENE], steps="each", step_options={"each": {"top_k": 2}})
    assert [name for name, own in reply["steps"].items() if own] == ["people", "each"]
    assert len(reply["steps"]["each"][0]["predictions"]) == 2
    assert "Did you mean 'people'" in str(model.answer([SCENE], steps=["peple"])[0])


def test_text_cannot_make_a_pattern_run_for_long(project):
    flags = {"slow": {"step": "text", "matches": "^(a|aa)+$"}}
    project.write("quick.png", plain("red"))
    steps = {"text": {"model": "reader"}}
    project.define("patterns", handler="pipeline", steps=steps, flags=flags, example="quick.png")
    project.build("patterns")
    with project.load("patterns") as loaded:
        began, (error,) = time.process_time(), loaded.answer([plain("blue")])
    assert "took over 0.25 s" in str(error)
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "{model: finder}",
            "{model: finder, when: {step: each}}",
            "line 5: .*people needs each needs",
        ),
        ("{model: finder}", "{model: fnder}", "line 5: .*Did you mean 'finder'"),
        ("{model: finder}", "{model: plain}", "line 5: .*is a pipeline itself"),
        ("{model: finder}", "{model: colours}", "line 6: .*'people' gives no boxes"),
        ("{model: finder}", "{model: finder, options: {topk: 1}}", "line 5: .*Unknown option"),
        (
            "{step: each, label: blue}",
            "{step: eahc}",
            "line 11: .*any.0.step: .*Did you mean 'each'",
        ),
        ("label: green", "label: gren", "line 10: .*Did you mean 'green'"),
        ("label: green", "label: no", "line 10: .*in quotes"),
        ("min_score: 0.2", "minscore: 0.2", "line 10: .*Did you mean 'min_score'"),
        ("a{200}", "(a", "line 12: .*not a valid pattern"),
        ("matches: 'a{200}'", "min_score: 0.5", "line 12: .*gives text"),
        ("colour: {model: colours, options: {top_k: 1}}", "colour: {model: vectors}", "no scores"),
        ("handler: crowds", "handler: classifier", "line 2: .*`steps` go with"),
    ],
)
def test_the_build_names_the_line_at_fault(project, old, new, words):
    project.write("models/wrong.yaml", PIPELINE.replace(old, new))
    with pytest.raises(UserError, match=words):
        project.build("wrong")


def test_evaluate_scores_the_flags_and_the_thresholds_of_a_cascade(project):
    steps = {"small": {"model": "colours"}}
    steps["large"] = {"model": "colours", "when": {"step": "small", "max_score": 0.75}}
    flags = {"hot": {"step": "small", "label": "red"}}
    project.define("cascade", handler="pipeline", steps=steps, flags=flags)
    project.build("cascade")
    for name, colour in {
        "hot/1": "red",
        "hot/2": "blue",
        "hot/3": (90, 80, 0),
        "none/4": "green",
    }.items():
        project.write(f"val/{name}.png", plain(colour))
    printed = project.call("evaluate", "cascade", "val").stdout
    assert "hot precision: 100.0%" in printed
    assert "hot recall: 66.7%" in printed
    (row,) = [line for line in printed.splitlines() if "0.75 (now)" in line]
    assert " 25% " in row


@pytest.fixture(scope="module")
def served(project):
    with project.serving("plain", "--allow-deploy") as server:
        yield server


def test_the_commands_print_draw_compare_and_count(project, served):
    project.write("in/scene.png", SCENE)
    printed = project.call("predict", "plain", "in/scene.png", "--draw", "drawn").stdout
    assert "each, crop 2:" in printed
    assert Image.open(project.root / "drawn/scene.boxes.png").size == (480, 300)
    project.call("batch", "plain", "in", "--out", "out.jsonl", "--workers", 1)
    line = json.loads((project.root / "out.jsonl").read_text())
    assert line["result"] == served.client.predict("plain", SCENE)
    assert wait_for(lambda: "each: 4 runs" in project.call("status", "plain").stdout)
    project.write("models/plain.yaml", PIPELINE.replace("crowds", "pipeline").replace("0.2", "0.9"))
    project.build("plain")
    project.write("in/yellow.png", plain((200, 180, 0)))
    refusal = project.call("deploy", "plain", "--images", "in", "--min-agreement", 0.9, expect=1)
    assert "flags: greenish" in refusal.stdout


def test_over_tritons_protocol_only_the_requested_outputs_are_computed(served):
    client = triton.InferenceServerClient(served.state.inference_url.removeprefix("http://"))

    def infer(data, *outputs):
        image = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(
            np.array([data], object)
        )
        return client.infer(
            "plain", [image], outputs=list(map(triton.InferRequestedOutput, outputs))
        )

    assert b"mixed" in infer(SCENE, "flags").as_numpy("flags")[0]
    (people,) = infer(plain((1, 0, 0)), "people").as_numpy("people")  # `risky` would fail
    assert json.loads(people)["detections"] == []
    assert {"steps", "step_options"} < {
        e["name"] for e in client.get_model_metadata("plain")["inputs"]
    }


def test_the_page_shows_the_flags_and_each_step(served, browser, tmp_path):
    (page := browser.new_page()).goto(f"{served.state.inference_url}/ui")
    expect(page.locator("#model-name")).to_contain_text("plain")
    page.set_input_files(
        "input[type=file]", {"name": "a.png", "mimeType": "image/png", "buffer": SCENE}
    )
    expect(page.locator(".flags")).to_contain_text("mixed")
    expect(page.get_by_text("Box 2")).to_have_count(2)
    page.screenshot(path=tmp_path / "page.png", full_page=True)


def test_a_plain_torchserve_runs_it(project, folder, model):
    folder.write("model_store/verdict.mar", project.archive("verdict").read_bytes())

    def ask():
        try:
            return httpx.post(
                f"{url}/predictions/verdict", content=SCENE, trust_env=False, timeout=90
            )
        except httpx.ConnectError:
            return None

    with folder.plain_torchserve() as (url, _):
        assert [wait_for(ask).json()] == model.answer([SCENE])
