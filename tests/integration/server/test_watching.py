"""Watching what a model says: scores in a release's check, shadows, and the answers' metrics."""

import json
import threading
from contextlib import contextmanager

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from servekit.common.archive import Archive
from servekit.deploy.checks import differ_only_in_precision
from servekit.tasks.classifier import TASK as CLASSIFIER
from servekit.tasks.detector import TASK as DETECTOR
from tests.front import Visitor
from tests.in_process import QuickFolder
from tests.support import colour_network, plain, save_pt2

MANY = """
from servekit.runtime import ImageHandler

class Many(ImageHandler):
    def preprocess(self, image):
        return [image.width]

    def predict(self, batch):
        return batch

    def postprocess(self, row, options):
        return {"predictions": [{"label": f'"n{row[0]}"', "score": 0.92}]}
"""


class Damped(torch.nn.Module):
    """Keeps every best label, and is sure of none."""

    def __init__(self):
        super().__init__()
        self.network = colour_network()

    def forward(self, images):
        return 0.15 * self.network(images)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("watching"))
    folder.define_colours(workers=1)
    (weights,) = folder.root.rglob("*.pt2")
    kept = weights.read_bytes()
    save_pt2(Damped(), weights)
    folder.build("colours")
    folder.archive("colours").rename(folder.root / "damped.mar")
    weights.write_bytes(kept)
    folder.write("handlers/many.py", MANY)
    folder.define("many", handler="many", workers=1)
    for name in ("colours", "many"):
        folder.build(name)
    for colour in ("red", "lime", "blue"):
        folder.write(f"photos/{colour}.png", plain(colour))
    folder.write("grey/a.png", plain("grey"))  # on which both versions agree
    with folder.serving("--allow-deploy"):
        yield folder


@contextmanager
def traffic(folder):
    replies, done, http = [], threading.Event(), Visitor(folder).http

    def send():
        while not done.wait(0.02):
            replies.append(http.post("/predictions/colours", content=plain("red")))

    (sender := threading.Thread(target=send)).start()
    try:
        yield replies
    finally:
        done.set()
        sender.join()


def test_a_version_that_keeps_its_labels_and_loses_its_scores_is_refused(live):
    done = live.call("deploy", "damped.mar", "--images=photos", "--min-agreement=0.95", expect=1)
    assert "agreement of 0.0% is below" in done.stderr
    assert "crossing    0.9: 3 of 3 fell below it" in done.stdout
    assert "shift       " in done.stdout


def test_a_shadow_finds_what_the_files_miss_and_clients_get_only_live_replies(live):
    flags = "--images=grey", "--min-agreement=0.95", "--shadow=100", "--shadow-seconds=2"
    assert "compared no request" in live.call("deploy", "damped.mar", *flags, expect=1).stderr
    with traffic(live) as replies:
        done = live.call("deploy", "damped.mar", *flags, expect=1)
    assert "agreement of 0.0% is below" in done.stderr
    assert "on request " in done.stdout
    assert len({(e.status_code, e.headers["X-Model-Version"], e.text) for e in replies}) == 1
    assert "servekit-answers" not in replies[0].headers


def test_labels_have_bounded_series_and_status_shows_the_commonest(live):
    http, widths = Visitor(live).http, [*range(1, 200), *[300] * 60]
    for width in widths:
        http.post("/predictions/many", content=plain("red", (width, 1)))
    counts = {
        sample.labels["label"]: sample.value
        for family in text_string_to_metric_families(live.server.client.metrics())
        for sample in family.samples
        if sample.name == "servekit_predictions_total" and sample.labels["model_name"] == "many"
    }
    assert (len(counts), counts['"n300"']) == (22, 51)
    assert sum(counts.values()) == pytest.approx(len(widths), abs=2)  # and the server's own check
    printed = live.call("status", "many").stdout
    assert '51 "n300"' in printed
    assert "100% over 0.9" in printed


def ranking(**scores):
    return {"predictions": [{"label": label, "score": score} for label, score in scores.items()]}


def test_agreement_forgives_rounding_and_near_ties_and_nothing_more():
    for a, b, agrees in [
        (ranking(cat=0.6, dog=0.2), ranking(cat=0.55, fox=0.21), True),
        (ranking(cat=0.41, dog=0.4), ranking(dog=0.42, cat=0.39), True),
        (ranking(cat=0.1), ranking(dog=0.1), False),
        (ranking(cat=0.99, dog=0.01), ranking(cat=0.89, dog=0.11), False),
        (ranking(cat=0.9, tag=0.8), ranking(cat=0.9), False),
    ]:
        assert (CLASSIFIER.agreement(a, b), CLASSIFIER.agreement(b, a)) == (agrees, agrees)
    sure, near, weak = (
        {"width": 9, "height": 9, "detections": [{"label": "cat", "score": e, "box": [0, 0, 5, 5]}]}
        for e in (0.97, 0.95, 0.6)
    )
    assert [DETECTOR.agreement(sure, each) for each in (near, weak)] == [1, 0]


def test_only_the_same_weights_count_as_a_change_of_precision(live, tmp_path):
    def as_int8(path):
        fields = (archive := Archive.read(path)).record.model_dump()
        fields["networks"]["model"]["tuned"]["precision"] = "int8"
        return archive.copy_with({"servekit.json": json.dumps(fields)}, tmp_path / path.name)

    own = Archive.read(live.archive("colours"))
    assert differ_only_in_precision(own, as_int8(own.path))
    assert not differ_only_in_precision(own, own)
    assert not differ_only_in_precision(own, as_int8(live.root / "damped.mar"))
