"""The architecture study, from its options to its report."""

import json
import subprocess
import sys

import psutil
import pytest

from loadtests.study.study import Study
from servekit.common.samples import sample
from tests.support import ENVIRONMENT, ROOT, Folder, running, wait_for

pytestmark = pytest.mark.slow


def test_a_tiny_study_of_a_server_that_needs_no_install(checkout, monkeypatch, tmp_path):
    """The command line always adds stock TorchServe, which needs pip, so this calls `Study`."""
    monkeypatch.chdir(checkout.root)
    (images := tmp_path / "labelled").mkdir()
    for name in ("coffee.jpg", "cat.jpg"):
        (images / name).write_bytes(sample(name))
    (images / "labels.tsv").write_text("coffee.jpg\tespresso\ncat.jpg\tgoldfish\n")
    options = {"images": images, "random_weights": False, "same_decoding": False}
    study = Study("resnet18", ["as-is"], ["servekit"], burst=4, rounds=2, **options)
    _, (table,) = study.run(out := tmp_path / "out", restart=False)
    assert [(row.spec.key, len(row.runs)) for row in table.rows] == [("servekit", 2)]
    text = (out / "study.md").read_text()
    assert "| servekit, private engines | " in text
    assert "| 50.0% (9 to 91) |" in text
    row = json.loads((out / "as-is/servekit/result.json").read_text())
    assert (row["summary"]["requests"], row["summary"]["errors"]) == (8, 0)


@pytest.mark.rivals
def test_a_killed_study_leaves_no_server_and_resumes(checkout, tmp_path):
    options = "--tables accelerator --contestants FastAPI-Sync --burst 4 --rounds 2"
    command = [sys.executable, "-m", "loadtests.study", *options.split(), "--out", tmp_path]
    study = subprocess.Popen(command, cwd=checkout.root, env=ENVIRONMENT)
    try:
        wait_for((first := tmp_path / "accelerator/rounds/1.json").exists, 300)
        started = psutil.Process(study.pid).children(recursive=True)
    finally:
        study.kill()
        study.wait()
    assert len(started) > 3
    wait_for(lambda: not running(started))
    saved = first.read_bytes()

    done = checkout.shell(f"{checkout.make} study ARGS='{options} --out {tmp_path}'")
    assert first.read_bytes() == saved
    assert [line.split()[2] for line in done.stderr.splitlines() if "images/s" in line] == [
        "2,"
    ] * 2
    assert "A SIMULATION" in done.stdout
    assert "| stock TorchServe | " in (tmp_path / "study.md").read_text()
    row = json.loads((tmp_path / "accelerator/stock/result.json").read_text())
    assert (row["summary"]["requests"], row["summary"]["errors"]) == (8, 0)
    assert "A SIMULATION" in row["warnings"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [("--contestants mosek", "Did you mean 'mosec'"), ("--full --burst 3", "leave them out")],
)
def test_wrong_options_exit_2_with_the_fix(options, message):
    command = [sys.executable, "-m", "loadtests.study", *options.split()]
    assert message in Folder(ROOT).shell(command, expect=2).stderr
