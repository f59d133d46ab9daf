"""What commit a6172f1 stored still opens, with no server. The project's tests serve its archive."""

import hashlib
import json
import re
import shutil

import pytest

import servekit
from servekit.common.hardware import this_machine
from servekit.runtime import UnsupportedImage
from servekit.tuning.outcome import Outcome
from tests.released import (
    SAVED,
    key_paths,
    missing_keys,
    read_bundle,
    saved_json,
    unpack,
    write_archive,
    write_photos,
)
from tests.support import COLOURS, Folder, plain


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("archive") / "colours.mar", "a6172f1/archive.txt")


@pytest.fixture
def project(tmp_path, archive):
    project = Folder(tmp_path)
    unpack("a6172f1/project.txt", project)
    project.write("model_store/colours.mar", archive.read_bytes())
    write_photos(project)
    yield project
    project.stop()


def test_load_gives_the_answers_that_the_archive_gave(archive):
    record = json.loads(read_bundle("a6172f1/archive.txt")["servekit.json"])
    recorded = saved_json("a6172f1/red-reply.json")["predictions"]
    with servekit.load(archive) as model:
        assert (model.name, model.version) == ("colours", record["version"])
        answers = model.predict(plain("red"))["predictions"]
        blue, error = model.predict_many([plain("blue"), b"text"], return_errors=True, top_k=1)
    assert answers == [pytest.approx(each, abs=1e-5) for each in recorded]
    assert [each["label"] for each in blue["predictions"]] == ["blue"]
    assert isinstance(error, UnsupportedImage)


def test_evaluate_scores_the_archive_as_a_classifier(project):
    project.write("photos/red/mislabelled.png", plain("blue"))
    assert re.search(r"top-1\W+75", project.run("evaluate", "colours", "photos").stdout, re.I)


def test_a_half_done_batch_is_resumed(project):
    unpack("a6172f1/batch.txt", project)
    before = (project.root / "out.jsonl").read_text()
    arguments = ("--out", "out.jsonl", "-o", "top_k=2", "--workers", 1)
    project.write("also-broken.png", "not an image")
    project.run("batch", "colours", "photos", "broken.png", "also-broken.png", *arguments)

    after = (project.root / "out.jsonl").read_text()
    assert after.startswith(before[: before.rindex("\n")])  # the last line was cut short
    lines = [json.loads(line) for line in after.splitlines()]
    photos = [f"photos/{colour}/1.png" for colour in COLOURS]
    sources = sorted(line["source"] for line in lines)
    assert sources == sorted([*photos, "broken.png", "also-broken.png"])
    assert missing_keys("batch lines", lines[before.count("\n") :]) == []
    for line in lines:
        if line["source"] in photos:
            assert line["result"]["predictions"][0]["label"] in line["source"]


def test_compare_reads_two_results(project):
    shutil.copy(SAVED / "a6172f1/result.json", project.root)
    project.run("compare", "result.json", "result.json", "--out", "out")
    comparison = json.loads((project.root / "out/comparison.json").read_text())
    assert comparison["speed_ratio"]["value"] == pytest.approx(1)
    assert missing_keys("comparison", comparison) == []


def tuner_state_name(version, machine):
    """Commit a6172f1 named the state by a digest of the archive, its settings and the machine."""
    cores = "1 core" if machine.cores == 1 else f"{machine.cores} cores"
    hardware = " and ".join([f"{cores} of {machine.cpu}", *machine.gpus])
    facts = [version, "1 worker x 1 thread, batch 1", hardware, [None, None], None]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12] + ".json"


def test_an_interrupted_tuning_is_resumed(project):
    version = json.loads(read_bundle("a6172f1/archive.txt")["servekit.json"])["version"]
    state = saved_json("a6172f1/tuner-state.json")
    name = tuner_state_name(version, this_machine())
    project.write(f".servekit/tune/colours/{name}", json.dumps(state))
    # The recorded trials have used up this budget, so the tuner stops before it starts a server.
    done = project.run("tune", "colours", "--budget", 0.01, expect=1)
    assert f"Resuming with {len(state['trials'])} trials" in done.stdout + done.stderr
    assert "--budget" in done.stderr


def test_tune_json_opens_with_every_key():
    stored = saved_json("a6172f1/tune.json")
    opened = Outcome.model_validate(stored).model_dump(mode="json")
    assert sorted(key_paths(stored) - key_paths(opened)) == []
    assert (opened["verdict"], opened["settings"]) == (stored["verdict"], stored["settings"])
