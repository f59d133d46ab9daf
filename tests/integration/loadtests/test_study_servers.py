"""The study's servers, each installed and really run."""

import httpx
import psutil
import pytest

from loadtests.study import catalog
from loadtests.study.artifacts import ModelArtifacts
from loadtests.study.catalog import SERVERS
from loadtests.study.label_check import (
    LabelCheck,
    ServerFailed,
    colour_check,
    photo_check,
    score_photos,
)
from loadtests.study.measurement import TableMeasurement
from loadtests.study.photos import prepare_photos
from loadtests.study.processes import OWNER_VARIABLE, self_clearing_folder
from loadtests.study.report import write_report
from loadtests.study.runner import BenchmarkRunner
from servekit.common.samples import sample
from servekit.tuning.space import Candidate
from tests.support import plain, running, wait_for
from tests.unit.loadtests.studies import ONE_WORKER, design, open_store

pytestmark = pytest.mark.slow

RIVALS = [
    pytest.param(key, marks=pytest.mark.rivals)
    for key, spec in SERVERS.items()
    if spec.kind == "rival"
]


@pytest.fixture(scope="module")
def artifacts(checkout):
    return ModelArtifacts(
        checkout.project, "resnet18", checkout.project.state / "study", random=False
    )


@pytest.fixture
def make_runner(checkout, artifacts, tmp_path):
    def make(table, check=None, images=None):
        photos = prepare_photos(images, tmp_path / "photos", artifacts.labels)
        check = check or colour_check(artifacts.labels)
        folders = checkout.project.state / "study/environments", scratch, tmp_path / "logs"
        return BenchmarkRunner(
            checkout.project, design(), table, artifacts, photos, check, *folders
        )

    with self_clearing_folder() as scratch:
        yield make


@pytest.mark.parametrize("key", [*RIVALS, "servekit-shared"])
def test_each_server_gives_the_right_labels_and_takes_a_burst_on_loopback(make_runner, key):
    spec = SERVERS[key]
    setting = Candidate.of(spec.layouts(2, True)[0], 4)
    with make_runner("accelerator").running(spec, setting) as server:
        run = server.burst(13, 100, seed=0)
        assert sum(each.images for each in run.samples if not each.error) in (13, 14)
        assert {each.images for each in run.samples} == ({4, 2} if "fastapi" in key else {1})
        assert len(server.target.urls) == (2 if spec.port_per_worker else 1)
        assert server.memory_mib() > 20
        own = [p for p in psutil.process_iter(["environ"]) if belongs_to(p, server.folder)]
        hosts = {c.laddr.ip for p in own for c in p.net_connections() if c.status == "LISTEN"}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
        if spec.client_batches:
            files = [("data", b"no image"), ("data", plain("red"))]
            url = f"{server.target.urls[0]}/predictions/resnet18"
            assert httpx.post(url, files=files, trust_env=False).status_code == 400
    wait_for(lambda: {each.status() for each in running(own)} == {psutil.STATUS_STOPPED})


def belongs_to(process, folder):
    return (process.info["environ"] or {}).get(OWNER_VARIABLE, "").startswith(str(folder))


@pytest.mark.rivals
def test_the_real_model_answers_alike_on_eager_torch_and_stock_and_is_scored(
    make_runner, artifacts, tmp_path
):
    (images := tmp_path / "labelled").mkdir()
    for name in ("coffee.jpg", "cat.jpg"):
        (images / name).write_bytes(sample(name))
    (images / "labels.tsv").write_text("coffee.jpg\tespresso\ncat.jpg\tgoldfish\n")
    check = photo_check(artifacts, prepare_photos(images, tmp_path / "check", None))
    runner = make_runner("as-is", check, images)
    for key in ("fastapi-sync", "stock"):
        with runner.running(SERVERS[key], ONE_WORKER) as server:
            assert score_photos(server.target, runner.photos) == [False, True]
    with runner.running(SERVERS["engine"], ONE_WORKER) as engine:
        assert engine.burst(8, 100, seed=0).throughput > 0


@pytest.mark.rivals
def test_two_swapped_labels_keep_a_server_from_being_timed(make_runner, artifacts, tmp_path):
    labels, images = zip(*colour_check(artifacts.labels).images.items(), strict=True)
    swapped = LabelCheck(dict(zip(labels, [images[1], images[0], *images[2:]], strict=True)), 1.0)
    with (
        pytest.raises(ServerFailed, match="2 of 8 images a wrong label"),
        make_runner("accelerator", swapped).running(SERVERS["fastapi-sync"], ONE_WORKER),
    ):
        pytest.fail("the server passed the label check")
    assert (tmp_path / "logs/fastapi-sync/server.log").exists()


def test_a_rival_that_cannot_be_installed_is_skipped_with_the_reason(
    make_runner, monkeypatch, tmp_path
):
    monkeypatch.setitem(catalog.REQUIREMENTS, "mosec", ("--no-index", "mosec==0"))
    runner = make_runner("accelerator")
    runner.design, runner.environments = design(contestants=("mosec",)), tmp_path / "environments"
    store = open_store(tmp_path / "out", contestants=("mosec",))
    TableMeasurement(runner, store, print).run()
    write_report(store)
    text = (store.folder / "study.md").read_text()
    assert "mosec: skipped. Its packages could not be installed" in text
    assert "mosec==0" in text
