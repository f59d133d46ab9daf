"""Many models within one memory budget, on real servers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import psutil
import pytest

from loadtests.copies import copy_as
from servekit.common.archive import Archive
from servekit.common.memory import session_mib
from servekit.runtime.cores import available_cores
from tests.foreign import foreign
from tests.front import Visitor, puppet
from tests.in_process import QuickFolder
from tests.support import free_port, plain, processes_in, running, wait_for

pytestmark = pytest.mark.xdist_group("fleet")

BUDGET_MIB = 700
HEAVY = [f"heavy{n}" for n in range(9)]  # of 100 MiB each


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, zoo):
    folder = QuickFolder.create(tmp_path_factory.mktemp("fleet"))
    for name in HEAVY:
        puppet(folder, name, mib=100)
    colours = Archive.read(zoo.archive("colours"))
    copy_as(colours, "pinned", folder.project.store, sleep="never", priority="high")
    with folder.serving("--memory", f"{BUDGET_MIB}M", "--allow-deploy"):
        yield Visitor(folder)


def states(visitor):
    return {name: m.state for name, m in visitor.server.client.status().defaults.items()}


def helper(visitor, name):
    children = psutil.Process(visitor.server.state.pid).children()
    return next(each for each in children if f"servekit.{name}" in each.cmdline())


def test_the_least_recently_used_sleep_and_a_request_wakes_them(fleet):
    pinned = fleet.pids("pinned")
    for name in HEAVY * 2:
        assert fleet.ask(name).text == f"{name} hello"
        assert session_mib(fleet.server.state.pid) < BUDGET_MIB
    now = states(fleet)
    assert [now[name] for name in (*HEAVY[:2], *HEAVY[-2:])] == ["asleep"] * 2 + ["ready"] * 2
    assert fleet.pids("pinned") == pinned
    assert fleet.http.get("/v2/models/heavy0/ready").is_success
    assert "heavy0  asleep" in fleet.folder.call("status", "--ready").stdout
    assert "asleep" in fleet.folder.call("status", "heavy0").stdout
    assert not fleet.status("heavy0").workers  # none of that woke it
    assert fleet.metric("servekit_wakes_total") >= len(HEAVY)
    assert fleet.metric("servekit_evictions_total", model_name="heavy0") >= 2
    measured = session_mib(fleet.server.state.pid)
    assert fleet.metric("servekit_memory_bytes") / 2**20 == pytest.approx(measured, rel=0.2)


def test_a_working_set_over_the_budget_is_slow_and_whole(fleet):
    """Each model has users until all have been answered, so only taking turns can end this."""
    unanswered = set(HEAVY)

    def use(name):
        while unanswered:
            assert fleet.ask(name, "sleep 0.02").text == f"{name} sleep 0.02"
            unanswered.discard(name)

    with ThreadPoolExecutor(3 * len(HEAVY)) as pool:
        list(pool.map(use, HEAVY * 3))


def test_an_openvino_worker_has_no_torch_and_priority_sets_niceness(fleet):
    reply = fleet.http.post("/predictions/pinned?top_k=1", content=plain("blue")).json()
    assert [each["label"] for each in reply["predictions"]] == ["pinned/blue"]
    fleet.ask("heavy0")
    (pinned,), (normal,) = fleet.pids("pinned"), fleet.pids("heavy0")
    assert "libtorch" not in Path(f"/proc/{pinned}/maps").read_text()
    assert psutil.Process(normal).nice() > psutil.Process(pinned).nice()


def test_a_quiet_model_is_answered_while_others_hold_every_core(fleet):
    holds = {name: fleet.folder.root / name for name in HEAVY[: min(2, available_cores())]}
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(fleet.ask, name, hold) for name, hold in holds.items()]
        wait_for(lambda: all(hold.exists() for hold in holds.values()))
        try:
            assert fleet.http.post("/predictions/pinned", content=plain("red")).is_success
        finally:
            for hold in holds.values():
                hold.unlink()
        assert all(each.result().is_success for each in held)


@pytest.mark.parametrize("victim", ["supervisor", "forkserver"])
def test_a_killed_helper_costs_no_request_and_leaves_no_orphan(fleet, victim):
    with ThreadPoolExecutor() as pool:
        running_request = pool.submit(fleet.ask, "heavy0", "sleep 1")
        wait_for(lambda: any(each.is_busy for each in fleet.status("heavy0").workers))
        family = (process := helper(fleet, victim)).children()
        process.kill()
        assert [fleet.ask(name).text for name in HEAVY] == [f"{name} hello" for name in HEAVY]
        assert running_request.result().is_success
    assert not running(family)
    assert wait_for(lambda: fleet.pids("pinned"))
    assert session_mib(fleet.server.state.pid) < BUDGET_MIB


def test_the_page_and_the_metadata_do_not_wait_for_the_supervisor(fleet):
    (supervisor := helper(fleet, "supervisor")).suspend()
    try:
        for path in ("/ui", "/openapi.json", "/v2/models/pinned"):
            assert fleet.http.get(path, timeout=20).is_success
    finally:
        supervisor.resume()


def test_a_new_supervisor_leaves_a_deployed_model_asleep(fleet):
    archive = puppet(fleet.folder, "late", mib=100)
    fleet.folder.call("deploy", archive)
    for name in HEAVY:
        fleet.ask(name)
    assert states(fleet)["late"] == "asleep"
    loads = fleet.metric("servekit_worker_load_seconds_count", model_name="late")
    helper(fleet, "supervisor").kill()
    assert fleet.ask(HEAVY[0]).is_success and fleet.ask(HEAVY[1]).is_success
    assert not fleet.status("late").workers
    assert fleet.metric("servekit_worker_load_seconds_count", model_name="late") == loads
    fleet.folder.call("undeploy", "late")
    archive.unlink()


def test_a_model_that_cannot_fit_is_refused_with_the_figures(fleet):
    archive = puppet(fleet.folder, "huge", mib=BUDGET_MIB)
    error = fleet.folder.call("deploy", archive, expect=1).stderr
    archive.unlink()
    assert "huge can't fit in memory" in error
    assert f"of {BUDGET_MIB} MiB. Raise --memory" in error
    assert fleet.ask("heavy0").is_success


def test_undeploy_drains_and_lasts_and_a_restart_loads_only_what_is_pinned(fleet):
    folder, hold = fleet.folder, fleet.folder.root / "hold"
    with ThreadPoolExecutor() as pool:
        accepted = [pool.submit(fleet.ask, "heavy0", hold)]
        wait_for(hold.exists)
        accepted.append(pool.submit(fleet.ask, "heavy0"))
        wait_for(lambda: fleet.status("heavy0").queued)
        undeploying = pool.submit(folder.run, "undeploy", "heavy0")
        wait_for(lambda: "heavy0" not in states(fleet))
        assert not fleet.ask("heavy0").is_success
        hold.unlink()
        assert [each.result().status_code for each in accepted] == [200, 200]
        undeploying.result()
    assert "heavy2" in folder.call("undeploy", "heavy22", expect=1).stderr
    fleet.server.client.unregister("heavy1", "1.0")
    assert "heavy1" not in folder.call("status", "--ready").stdout

    processes = folder.server_processes()
    processes[0].kill()  # the JVM
    wait_for(lambda: not running(processes))
    assert "Undeployed, so not served: heavy0" in folder.serve("--allow-deploy").stderr
    again = Visitor(folder)
    assert states(again) == dict.fromkeys(HEAVY[1:], "asleep") | {"pinned": "ready"}
    folder.call("deploy", "heavy0")
    assert again.ask("heavy0").is_success


@pytest.mark.skipif(available_cores() < 2, reason="needs a second core")
def test_auto_workers_follow_traffic(folder):
    handler = """
import time
from servekit.runtime import ImageHandler

class Slow(ImageHandler):
    def preprocess(self, image):
        return [0]

    def predict(self, batch):
        time.sleep(0.05)
        return batch

    def postprocess(self, output, options):
        return {}
"""
    folder.write("handlers/slow.py", handler)
    folder.define("slow", handler="slow", workers="auto", batchSize=1)
    folder.build("slow")
    with folder.serving(), ThreadPoolExecutor(8) as pool:
        visitor, done = Visitor(folder), Event()

        def use():
            while not done.is_set():
                visitor.http.post("/predictions/slow", content=plain("red")).raise_for_status()

        assert len(visitor.pids("slow")) == 1
        users = [pool.submit(use) for _ in range(8)]
        try:
            wait_for(lambda: len(visitor.pids("slow")) > 1)
        finally:
            done.set()
        assert [user.result() for user in users] == [None] * 8
        wait_for(lambda: len(visitor.status("slow").workers) == 1)


def test_every_broken_archive_is_named_and_over_a_hundred_models_are_listed(folder):
    names = [f"m{n:03}" for n in range(103)]
    for name in names:
        puppet(folder, name)
    broken = [folder.write(f"{name}.broken", "") for name in ("m007", "m099")]
    error = folder.serve("--memory", "600M", expect=1).stderr
    assert "m007 failed to load: OSError: the licence server is down" in error
    assert "m099 failed to load" in error
    folder.stop()
    for path in broken:
        path.unlink()
    with folder.serving("--memory", "600M") as server:
        assert Visitor(folder).ask("m001").is_success
        scrape = server.client.metrics()
        assert len(scrape) < len(names) * 1200
        assert 'seconds_bucket{model_name="m001"' in scrape
        assert 'seconds_bucket{model_name="m002"' in server.client.metrics("m002")
        assert sorted(server.client.list_models()) == names
        assert folder.call("status").stdout.count("\nm") == 1 + len(names)


def test_a_forked_worker_behaves_as_a_fresh_one(folder):
    """It draws its own random numbers, can return tensors, and gets its archive's own packages."""
    drawing = "import numpy\ndef handle(batch, _):\n    return [str(numpy.random.rand())]"
    tensors = "import torch\ndef handle(batch, _):\n    return [torch.ones(1)]"
    own = "import PIL\ndef handle(batch, _):\n    return [PIL.ORIGIN]"
    archives = [foreign(folder, name, name, handler=drawing) for name in ("one", "two")]
    archives.append(foreign(folder, "tensors", "tensors", handler=tensors))
    shadowing = Archive.read(foreign(folder, "plain", "shadowing", handler=own))
    package = {"PIL.py": "ORIGIN = 'the archive'"}
    archives.append(shadowing.copy_with(package, folder.root / "shadowing.mar").path)
    with folder.serving(*archives):
        visitor = Visitor(folder)
        assert visitor.ask("one").text != visitor.ask("two").text
        assert visitor.ask("tensors").content.startswith(b"PK")  # as torch.save writes
        assert visitor.ask("shadowing").text == "the archive"


@pytest.mark.parametrize("sign", ["start.lock", "server.json"])
def test_stop_ends_a_server_that_is_still_starting(folder, sign):
    port = free_port()
    with folder.start("serve", "--detach", foreign(folder, "one"), "--port", port) as serve:
        wait_for((folder.project.state / sign).exists)
        assert "Stopped" in folder.call("stop").stdout
        assert serve.wait(60) == 1
        assert "stopped before it was ready" in serve.stdout.read()
    assert not processes_in(folder.root)
