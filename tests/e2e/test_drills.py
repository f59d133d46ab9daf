"""The drills' short forms, on one server of a tiny model. Their timed targets are not checked."""

import pytest

from loadtests.drills import budget, canaries, chaos, faults, stress
from loadtests.drills.client import WRONG_ANSWER, send
from loadtests.drills.server import DrillServer
from tests.support import COLOURS, Folder, plain

pytestmark = pytest.mark.slow

# A classifier with no network, so that its workers start quickly. The pause sets the capacity.
HANDLER = """
import time

from servekit.runtime import BaseOptions, ImageHandler, center_crop

LABELS = ["red", "green", "blue"]


class Colours(ImageHandler):
    class Options(BaseOptions):
        top_k: int = 3

    def preprocess(self, image):
        return center_crop(image, 4)

    def predict(self, batch):
        time.sleep(0.04)
        return batch[:, 0, 0] / 255

    def postprocess(self, scores, options):
        best = (-scores).argsort()[: options.top_k]
        return {"predictions": [{"label": LABELS[n], "score": float(scores[n])} for n in best]}
"""
CAPACITY = 2 * 2 / 0.04


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = Folder.create(tmp_path_factory.mktemp("drills"))
    folder.write("handlers/colours.py", HANDLER)
    folder.define("colours", handler="colours", workers=2, batchSize=2, jobQueueSize=200)
    folder.build("colours")
    images = [plain(colour, (300, 200), "JPEG") for colour in COLOURS]
    root = tmp_path_factory.mktemp("served")
    with DrillServer(folder.project, folder.archive("colours"), images, root) as served:
        yield served


def test_the_drills_notice_a_wrong_answer(served):
    mislabelled = served.requests[0]._replace(results=served.requests[1].results)
    assert [each.error for each in send(served.url, [(0, mislabelled)])] == [WRONG_ANSWER]


def test_the_capacity_comes_from_bench(served):
    assert 0 < served.measure_capacity(users=8, seconds=1, warm_up=0) <= CAPACITY


def test_roll_outs_lose_no_request(served):
    assert faults.roll_outs(served, rate=15, steps=2).failures == []


def test_canaries_refuse_a_failing_and_a_slow_version_and_take_a_good_one(served):
    assert canaries.canaries(served, users=4, percent=50).failures == []


def test_a_killed_worker_fails_no_request(served):
    assert faults.worker_killed(served, rate=20, margin=0.5).failures == []


def test_an_overload_is_refused_with_503(served):
    assert stress.overload(served, CAPACITY, seconds=2.5, margin=1).failures == []


def test_mixed_requests_restart_no_worker_and_leak_no_file(served):
    assert stress.soak(served, rate=80, count=240).failures == []


def test_more_large_uploads_than_the_jvm_can_hold(served):
    assert stress.large_uploads(served, rate=5, waves=[150]).failures == []  # 5 GiB in all


def test_every_client_gets_its_own_reply_amid_kills_and_deploys(served):
    assert chaos.mixed(served, 600, chaos.Pace(kills=1.5, deploys=1)).failures == []


def test_the_same_while_models_sleep_and_wake(zoo, tmp_path):
    archive, images = zoo.archive("colours"), [plain(colour) for colour in COLOURS]
    flags = ["--memory=440M", *map(str, chaos.write_fleet(archive, tmp_path, 14))]
    with DrillServer(zoo.project, archive, images, tmp_path, flags) as fleet:
        assert chaos.fleet(fleet, 200, chaos.Pace(kills=1.5, deploys=1)).failures == []


def test_the_largest_requests_stay_within_the_budget(zoo, folder, tmp_path):
    folder.define_colours(workers=1)
    folder.build("colours")
    archive = folder.archive("colours")
    flags = ["--memory=700M", *map(str, chaos.write_fleet(archive, tmp_path, 3))]
    with DrillServer(zoo.project, archive, [plain("red")], tmp_path, flags) as fleet:
        assert budget.large_requests(fleet, chaos.copies_on(fleet), rate=5).failures == []


def test_a_killed_jvm_ends_serve_and_leaves_no_worker(served):  # last, as it ends the server
    assert faults.jvm_killed(served, rate=20, margin=0.5).failures == []
    assert not (served.project.state / "server.json").exists()
