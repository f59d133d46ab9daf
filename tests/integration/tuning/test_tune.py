"""`servekit tune` on real servers, over a few settings so that it is quick."""

import json
import signal

import pytest
import yaml

from servekit.cli.tuning import tune
from servekit.common.errors import UserError
from servekit.packaging.spec.model_edit import set_keys
from servekit.tuning import search, space, trial_runner, validation
from servekit.tuning.server_pool import CandidateFailed, ServerPool
from servekit.tuning.space import Candidate, Layout, Space
from servekit.tuning.state import SearchState
from servekit.tuning.tuned_model import TunedModel
from tests.support import colour_network, free_port, plain, processes_in, save_pt2, wait_for

pytestmark = pytest.mark.slow

# A batch costs the same whatever its size, and a large one ends the worker.
BATCHY_HANDLER = """
import os
import time
from servekit.runtime import ImageHandler

class Batchy(ImageHandler):
    def preprocess(self, image):
        return self.networks["model"].fit(image)

    def predict(self, batch):
        if len(batch) > 4:
            os._exit(1)
        time.sleep(0.05)
        return self.networks["model"](batch)

    def postprocess(self, scores, options):
        return {"best": scores.argmax()}
"""


@pytest.fixture
def few_settings(folder, monkeypatch):
    monkeypatch.chdir(folder.root)
    monkeypatch.setattr(TunedModel, "space", Space([Layout(1, 1)], [1, 4, 8]))
    monkeypatch.setattr(validation, "MIN_RUNS", 3)
    monkeypatch.setattr(validation, "_ROUNDS", 3)
    monkeypatch.setattr(validation, "_LONGEST_RUN", 1)
    monkeypatch.setattr(search, "_ROUNDS", 1)
    monkeypatch.setattr(space, "DELAYS_MS", space.DELAYS_MS[:1])


def outcome_in(folder):
    return json.loads((folder.root / "out/tune.json").read_text())


def test_tune_resumes_skips_a_crash_validates_the_gain_and_writes_it(
    folder, few_settings, monkeypatch, capsys, browser
):
    monkeypatch.setattr(trial_runner, "_MAX_RUN", 0.5)
    folder.write("handlers/batchy.py", BATCHY_HANDLER)
    folder.define_colours("batchy", handler="batchy", workers=1, threads=1)
    path = folder.project.model_file("batchy")
    path.write_text(f"# mine\n{path.read_text()}batchSize: 1  # for now\n")
    folder.build("batchy")
    folder.write("photos/a.png", plain("red"))

    options = ("--images", "photos", "--budget", 4, "--expect", "any")
    with folder.start("tune", "batchy", *options) as first:
        assert any("screen" in line for line in first.stdout)
        wait_for(lambda: len(list(folder.project.state.glob("tune/*/*/*/server.json"))) == 2)
        with pytest.raises(UserError, match="Another `servekit tune` is running"):
            tune("batchy")
        first.send_signal(signal.SIGINT)
        assert "resumes with the 1 trials" in first.stdout.read()
    assert (first.returncode, processes_in(folder.root)) == (1, [])
    (kept,) = SearchState.read(next(folder.project.state.glob("tune/batchy/*.json"))).trials

    tune("batchy", images=folder.root / "photos", budget=4, out=folder.root / "out", expect="any")
    outcome = outcome_in(folder)
    assert outcome["trials"][0] == kept.model_dump(mode="json")
    assert {t["candidate"]["batch_size"] for t in outcome["trials"] if t["failure"]} == {8}
    assert outcome["verdict"] == "better"
    assert 1 < outcome["gain"]["low"] < outcome["gain"]["high"]
    assert {"queue", "decode", "model", "reply"} == set(outcome["proven"]["winner"]["time_ms"])
    assert "The model is the bottleneck" in capsys.readouterr().out
    result = json.loads((folder.root / "out/winner/result.json").read_text())
    assert result["settings"]["batchy"]["batchSize"] == 4
    assert result["targets"][0]["reply"] == "any"  # without --expect, it would be "json"
    assert path.read_text().startswith("# mine\n")
    assert "\nbatchSize: 4  # for now\n" in path.read_text()
    assert yaml.safe_load(path.read_text())["jobQueueSize"] == outcome["queue_size"]
    assert not list(folder.project.state.glob("tune/batchy/server-*"))
    assert "java" not in [process.name() for process in processes_in(folder.root)]

    page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
    page.goto((folder.root / "out/report.html").as_uri())
    assert f"{outcome['gain']['low']:.2f} to" in page.inner_text("#verdict")
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 2
    assert page.locator("#trials tr").count() == len(outcome["trials"]) + 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    assert folder.build("batchy").batch_size == 4
    assert folder.said == ["the networks are unchanged, so reusing them"]
    # It warns before it looks for Java, so no server has to start.
    serve = ("serve", "--port", free_port())
    assert "tuned for" not in folder.run(*serve, expect=1, JAVA_HOME="/none").stderr
    set_keys(path, {"tunedFor": {"cpu": "Another", "cores": 96}})
    folder.build("batchy")
    assert "96 cores of Another" in folder.run(*serve, expect=1, JAVA_HOME="/none").stderr


def test_a_target_that_nothing_meets_names_the_closest_for_a_foreign_archive(
    folder, few_settings, monkeypatch
):
    monkeypatch.setattr(validation, "MIN_RUNS", 2)
    monkeypatch.setattr(search.Search, "_screen_layouts", lambda _: None)
    monkeypatch.setattr(search.Search, "_climb", lambda _: None)
    monkeypatch.setattr(validation, "_FIRST_RATE_SHARE", 0)
    monkeypatch.setattr(validation, "samples_needed", lambda _: 0)
    folder.build_foreign()
    with pytest.raises(UserError, match=r"within 0\.01 ms\. The closest is 1 worker.*Raise --p99"):
        tune("echo.mar", p99=0.01, budget=4, out=folder.root / "out")
    outcome = outcome_in(folder)
    assert (outcome["verdict"], outcome["settings"]) == ("missed", {})
    assert outcome["proven"]["winner"]["load"]["mode"] == "rate"


def test_a_tensor_model_is_tuned_on_its_own_example(folder, few_settings, monkeypatch):
    monkeypatch.setattr(TunedModel, "space", Space([Layout(1, 1)], [1, 4]))
    monkeypatch.setattr(trial_runner, "_MAX_RUN", 0.5)
    monkeypatch.setattr(validation, "MIN_RUNS", 2)
    monkeypatch.setattr(validation, "_ROUNDS", 2)
    save_pt2(colour_network(), folder.root / "net.pt2", shape=(2, 3, 4, 4))
    folder.define("net", {"weights": "net.pt2"}, handler="tensor", workers=1, threads=1)
    folder.build("net")
    tune("net", budget=4, dry_run=True, out=folder.root / "out")
    outcome = outcome_in(folder)
    assert {trial["candidate"]["batch_size"] for trial in outcome["trials"]} >= {1, 4}
    assert all(trial["throughput"] and not trial["failure"] for trial in outcome["trials"])
    assert outcome["proven"]["winner"]["summary"]["errors"] == 0


def test_settings_that_the_server_does_not_take_fail_the_candidate(folder, monkeypatch, tmp_path):
    tuned = TunedModel.find(folder.project, str(folder.build_foreign()))
    repack = TunedModel.repack
    ignoring = lambda self, _, *rest: repack(self, tuned.current, *rest)  # noqa: E731
    monkeypatch.setattr(TunedModel, "repack", ignoring)
    with (
        ServerPool(folder.project, tuned, tmp_path, None) as pool,
        pytest.raises(CandidateFailed, match="1, not 8"),
    ):
        pool.serve(Candidate.of(Layout(1, 1), 8), 120)


def test_auto_stays_where_it_means_the_winner_and_an_opt_out_holds(zoo):
    def tuned(**keys):
        found = TunedModel.find(zoo.project, "colours")
        machine = found.hardware.model_copy(update={"cores": 8, "gpus": []})
        record = found.record.model_copy(update={"workers": "auto"} | keys)
        return TunedModel(found.archive, found.file, record, {}, machine, 0)

    def layout_keys(*layout):
        keys = tuned().keys_for(Candidate.of(Layout(*layout), 1), 9)
        return {key: keys[key] for key in ("workers", "threads", "sharedEngine") if key in keys}

    assert layout_keys(8, 1) == {}
    assert layout_keys(4, 2) == {"workers": 4}
    assert layout_keys(4, 1, True) == {"workers": 4, "threads": 1, "sharedEngine": True}
    assert any(layout.shared_engine for layout in tuned().space.layouts)
    assert not any(each.shared_engine for each in tuned(shared_engine=False).space.layouts)
