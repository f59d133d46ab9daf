"""A project as commit a6172f1's `servekit init` wrote it, built and served by today's code.

One server has two models: `tiny`, built now from the recorded handler, and `colours`, which
commit a6172f1 built and deployed.
"""

import base64
import json
import sys
import zipfile

import httpx
import pytest

import servekit
from tests.released import (
    SAVED,
    missing_keys,
    saved_json,
    unpack,
    write_archive,
    write_photos,
)
from tests.support import ROOT, Folder, free_port, plain

SMALL = {"network": {"engine": "torch"}, "workers": 1, "threads": 1, "device": "cpu"}
BENCH = "--users 1 --runs 2 --duration 0.3 --warm-up 0.1 --images photos/red --out bench"
LOCUST = (
    "locust -f loadtests/locustfile.py --headless --only-summary -u 3 -r 50 -t 2s --warm-up 0.2 "
    "--models tiny,colours --images photos/red --out locust"
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Folder(tmp_path_factory.mktemp("released"))
    unpack("a6172f1/project.txt", project)
    # The samples are binary, so they are not recorded.
    (project.root / "samples").symlink_to(
        Folder.create(tmp_path_factory.mktemp("samples")).root / "samples"
    )
    write_photos(project)
    project.define_colours("tiny", **SMALL)
    project.shell([sys.executable, ROOT / "scripts/ocr_test_weights.py", "ocr-weights"])
    project.shell("make archive MODELS='tiny ocr' OCR_WEIGHTS=ocr-weights")
    return project


@pytest.fixture(scope="module")
def port(project):
    """The port of a server that starts from the recorded deploy history."""
    project.write(".servekit/deployed/history.json", (SAVED / "a6172f1/history.json").read_bytes())
    first, second = (
        project.root / ".servekit/deployed" / n for n in saved_json("a6172f1/deployed.json")
    )
    write_archive(first, "a6172f1/archive.txt")
    write_archive(second, "a6172f1/archive.txt", "a6172f1/archive-second-version.txt")
    write_archive(project.root / "model_store/colours.mar", "a6172f1/archive.txt")
    port = free_port()
    try:
        project.shell(f"make serve PORT={port} MODELS='--allow-deploy tiny colours'")
        yield port
    finally:
        project.stop()


def replies_of(model, port):
    """One reply of each kind, by name."""
    red, route = plain("red"), f"/predictions/{model}"
    encoded = base64.b64encode(red).decode()
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [encoded]}
    infer = f"/v2/models/{model}/infer"
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
        replies = {
            "prediction": http.post(route, content=red),
            "stock prediction": http.post(route, content=red, headers={"X-Reply-Format": "stock"}),
            "several files": http.post(route, files=[("data", red), ("data", b"text")]),
            "json request": http.post(route, json={"images": [encoded], "top_k": 1}),
            "error": http.post(route, content=b"text"),
            "v2 inference": http.post(infer, json={"id": "1", "inputs": [image]}),
            "v2 error": http.post(infer, json={"inputs": [image | {"name": "other"}]}),
            "describe": http.get(f"http://127.0.0.1:{port + 1}/models/{model}?customized=true"),
        }
    found = {name: reply.json() for name, reply in replies.items()}
    (description,) = found["describe"]
    if isinstance(description["customizedMetadata"], str):
        description["customizedMetadata"] = json.loads(description["customizedMetadata"])
    return found


def with_todays_handler(archive, handler, path):
    """A copy of an archive with today's built-in handler."""
    files = sorted(handler.rglob("*.py")) if handler.is_dir() else []
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if not name.startswith("handler/"):
                new.writestr(name, old.read(name))
        for file in files:
            new.write(file, f"handler/{file.relative_to(handler)}")
        if not files:
            new.write(handler, "handler/__init__.py")
    return path


@pytest.mark.parametrize("model", ["tiny", "colours"])
def test_replies_keep_their_keys_and_answers(port, model):
    replies = replies_of(model, port)
    missing = {name: missing_keys(name, reply) for name, reply in replies.items()}
    assert missing == {name: [] for name in replies}
    recorded = saved_json("a6172f1/red-reply.json")["predictions"]
    assert replies["prediction"]["predictions"] == [pytest.approx(e, abs=1e-5) for e in recorded]
    assert (replies["error"]["code"], replies["error"]["type"]) == (415, "UnsupportedImage")


def test_predict_prints_the_recorded_archives_answer(project, port):
    arguments = ("predict", "colours", "photos/blue/1.png", "-o", "top_k=1")
    assert "%  blue" in project.run(*arguments).stdout
    assert missing_keys("prediction", json.loads(project.run(*arguments, "--json").stdout)) == []


def test_the_locustfile_runs_under_locust(project, port):
    project.shell(f"{LOCUST} -H http://127.0.0.1:{port}")
    result = json.loads((project.root / "locust/result.json").read_text())
    assert result["summary"]["errors"] == 0
    assert all(result["models"][name]["requests"] for name in ("tiny", "colours"))
    assert result["management"]
    assert [target["reply"] for target in result["targets"]] == ["classifier", "classifier"]


def test_make_loadtest_writes_every_key_of_a_result(project, port):
    project.shell(f"make loadtest MODEL=tiny ARGS='{BENCH}'")
    result = json.loads((project.root / "bench/result.json").read_text())
    assert result["summary"]["requests"] > 0
    assert missing_keys("result", result) == []


def test_the_deployed_version_is_served_and_rolls_back(project, port):
    def served_version():
        url = f"http://127.0.0.1:{port + 1}/models/colours"
        return httpx.get(url, trust_env=False).json()[0]["modelVersion"]

    first, second = saved_json("a6172f1/history.json")["models"]["colours"]["versions"]
    assert served_version() == second["version"]
    project.run("rollback", "colours")
    assert served_version() == first["version"]


def test_the_recorded_ocr_handler_reads_on_todays_runtime(project):
    with servekit.load(project.archive("ocr")) as model:
        reply = model.predict(project.root / "samples/receipt.png")
    assert reply["text"].startswith("SAMPLE BAKERY\nReceipt 2041, table 7\n")
    assert missing_keys("ocr", reply) == []


@pytest.mark.parametrize(
    ("model", "handler", "kind"), [("tiny", "classifier.py", "prediction"), ("ocr", "ocr", "ocr")]
)
def test_todays_handlers_keep_the_keys_of_their_replies(project, tmp_path, model, handler, kind):
    source = ROOT / "handlers" / handler
    archive = with_todays_handler(project.archive(model), source, tmp_path / "today.mar")
    with servekit.load(archive) as loaded:
        assert missing_keys(kind, loaded.predict(project.root / "samples/receipt.png")) == []
