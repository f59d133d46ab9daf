"""deploy's comparison of answers, and its canary. test_drills.py has the canary's verdicts."""

import shutil

import pytest

from servekit.common.archive import Archive
from tests.front import Visitor
from tests.in_process import QuickFolder
from tests.support import COLOURS, plain, wait_for


@pytest.fixture(scope="module")
def live(tmp_path_factory, zoo):
    """A served model, with same.mar, reversed.mar (its labels) and labelled photos beside it."""
    folder = QuickFolder.create(tmp_path_factory.mktemp("checks"))
    archive = Archive.read(zoo.archive("colours"))
    archive.copy_with({"note": "another digest"}, folder.root / "same.mar")
    labels = {"networks/model/labels.txt": "\n".join(COLOURS[::-1])}
    archive.copy_with(labels, folder.root / "reversed.mar")
    for colour in COLOURS:
        for side in range(40, 44):
            folder.write(f"photos/{colour}/{side}.png", plain(colour, (side, side)))
    folder.project.store.mkdir()
    shutil.copy(archive.path, folder.project.store)
    with folder.serving("--allow-deploy"):
        yield folder


def ask(folder):
    reply = Visitor(folder).http.post("/predictions/colours", content=plain("red"))
    return reply.json()["predictions"][0]["label"], reply.headers["X-Model-Version"]


def test_reversed_labels_are_refused_or_warned_of(live):
    before = ask(live)
    done = live.call("deploy", "reversed.mar", "--images=photos", "--min-agreement=0.9", expect=1)
    assert "agreement of 33.3% is below" in done.stderr
    assert "live        top-1 100.0%" in done.stdout
    assert "new         top-1 33.3%" in done.stdout
    assert (ask(live), len(live.server.client.versions("colours"))) == (before, 1)

    assert "agrees with the live one by only" in live.call("deploy", "reversed.mar").stderr
    label, version = ask(live)
    assert label == "blue"
    assert version != before[1]
    done = live.call("batch", "colours", "photos/red/40.png", "--out=out.jsonl", "--workers=1")
    assert f"colours means its served version, {version}" in done.stderr
    assert '"predictions":[{"label":"blue"' in (live.root / "out.jsonl").read_text()
    assert "top-1: 33.3%" in live.call("evaluate", "colours", "photos").stdout
    live.call("rollback", "colours")
    assert "agreement   100.0%" in live.call("deploy", "same.mar", "--min-agreement=1").stdout
    live.call("rollback", "colours")


def test_a_canary_with_no_traffic_keeps_the_old_version(live):
    before = ask(live)
    done = live.call("deploy", "same.mar", "--canary=50", "--canary-seconds=1", expect=1)
    assert "too little traffic" in done.stderr
    assert (ask(live), len(live.server.client.versions("colours"))) == (before, 1)


def test_a_killed_canary_stops_by_itself_and_shows_in_status(live):
    before = ask(live)
    with live.start("deploy", "reversed.mar", "--canary=99") as deploy:
        assert any(line.startswith("Sending") for line in deploy.stdout)
        wait_for(lambda: (reply := ask(live))[0] == "blue" and reply[1] != before[1])
        assert "being tried" in live.call("status").stdout
        deploy.kill()
    wait_for(lambda: ask(live) == ask(live) == ask(live) == before)
    assert "interrupted deploy" in live.call("status").stdout
    live.call("rollback", "colours")
    assert (ask(live), len(live.server.client.versions("colours"))) == (before, 1)
