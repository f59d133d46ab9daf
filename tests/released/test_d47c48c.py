"""What commit d47c48c stored still opens, and the handlers that its `init` wrote still build."""

# ruff: noqa: F811 (each test's `folder` is the imported fixture)

import json
import sys

import pytest

import servekit
from servekit.common.archive import Archive
from servekit.common.samples import sample
from servekit.planning.result import FleetPlan
from tests.detectors import define_finder, scene
from tests.foreign import foreign
from tests.in_process import folder  # noqa: F401
from tests.released import SAVED, key_paths, saved_json, unpack, write_archive
from tests.support import ROOT, plain

REPLIES = saved_json("d47c48c/green-replies.json")


def archive(name, path):
    return write_archive(path, "d47c48c/runtime.txt", f"d47c48c/{name}.txt")


def assert_is_recorded(name, reply):
    if "predictions" in REPLIES[name]:  # this CPU may lack the bf16 that gave format4's scores
        recorded = [pytest.approx(each, abs=0.01) for each in REPLIES[name]["predictions"]]
        assert reply["predictions"][:1] == recorded[:1]
    else:
        assert reply == REPLIES[name]


@pytest.mark.parametrize("name", REPLIES)
def test_load_gives_the_answer_that_an_archive_gave(tmp_path, name):
    with servekit.load(archive(name, tmp_path / "old.mar")) as model:
        assert_is_recorded(name, model.predict(plain("green")))


def test_a_server_starts_from_the_deploy_history_and_names_the_old_archives(folder):
    history = saved_json("d47c48c/history.json")
    folder.write(".servekit/deployed/history.json", json.dumps(history))
    first, second, deployed = (
        f".servekit/deployed/{name}-{version['digest'][:16]}.mar"
        for name in ("echo", "format2")
        for version in history["models"][name]["versions"]
    )
    archive("format2", folder.root / deployed)
    foreign(folder, "one", path=first)
    two = Archive.read(foreign(folder, "two"))
    two.with_version(history["models"]["echo"]["versions"][1]["version"], folder.root / second)
    for name in ("format3", "format4"):
        archive(name, folder.project.store / f"{name}.mar")

    warnings = folder.serve("--allow-deploy").stderr
    assert "An older servekit built format4, format2. " in warnings
    assert "Undeployed, so not served: format3" in warnings
    folder.call("deploy", "format3")
    client = folder.server.client
    for name in REPLIES:
        assert_is_recorded(name, client.predict(name, plain("green")))
    assert client.predict("echo", b"hi") == "two"
    folder.call("rollback", "echo")
    assert client.predict("echo", b"hi") == "one"


def test_a_batch_resumes_from_its_saved_pages(folder):
    unpack("d47c48c/batch.txt", folder)
    paged = archive("paged", folder.project.store / "paged.mar")
    folder.call("batch", paged, "long.tif", "--out", "out.jsonl", "--workers", 2)
    pages = json.loads((folder.root / "out.jsonl").read_text())["result"]["pages"]
    assert [page["red"] for page in pages] == list(range(12))
    assert [page["red"] for page in pages if page["reader"] == "d47c48c"] == [3, 4]


def test_plan_json_opens_with_every_key():
    stored = (SAVED / "d47c48c/plan.json").read_text()
    opened = FleetPlan.model_validate_json(stored).model_dump(mode="json")
    assert sorted(key_paths(json.loads(stored)) - key_paths(opened)) == []
    assert opened["machines"][0]["models"]["format4"]["rate"] == 5


def test_a_projects_copies_of_the_handlers_build_and_answer(folder):
    unpack("d47c48c/project.txt", folder)
    folder.define_colours()
    folder.define_colours("vectors", {"labels": None}, handler="embedder")
    define_finder(folder)
    folder.shell([sys.executable, ROOT / "scripts/ocr_test_weights.py", "weights"])
    folder.write(
        "models/ocr.yaml",
        (folder.root / "models/ocr.yaml").read_text().replace("precision: auto", "precision: fp32"),
    )
    said = folder.call("archive", "colours", "vectors", "finder", "ocr", "--ocr-weights", "weights")
    assert said.stdout.count("hides the built-in handler") == 4

    def reply(name, image):
        with servekit.load(folder.archive(name)) as model:
            return model.predict(image)

    assert reply("colours", plain("blue"))["predictions"][0]["label"] == "blue"
    assert len(reply("vectors", plain("blue"))["embedding"]) == 3
    (found,) = reply("finder", scene((300, 200), red=(30, 40, 150, 160)))["detections"]
    assert (found["label"], found["box"]) == ("red", pytest.approx([30, 40, 150, 160], abs=5))
    assert reply("ocr", sample("receipt.png"))["text"].startswith("SAMPLE BAKERY")
