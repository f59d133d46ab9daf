"""Quiet models that wake as threads of one process, on a real server."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import psutil
import pytest

from loadtests.copies import copy_as
from servekit.common.archive import Archive
from servekit.runtime.cores import available_cores
from tests.clips import colours, video
from tests.front import Visitor
from tests.in_process import QuickFolder
from tests.support import plain, wait_for

pytestmark = pytest.mark.xdist_group("shared processes")

NAMES = [f"m{number}" for number in range(available_cores() * 4 + 4)]

HANDLER = """
import os, signal, time
from servekit.runtime import BaseOptions, Counter, ImageHandler

SEEN = Counter("seen_total")

class Obedient(ImageHandler):
    may_share_process = True

    class Options(BaseOptions):
        order: str = ""

    def setup(self):
        self.labels = self.file("labels.txt").read_text().split()

    def preprocess(self, image):
        return self.networks["model"].fit(image)

    def postprocess(self, output, options):
        SEEN.add()
        if options.order == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if options.order == "print":
            print("printed by", self.labels[0])
        if options.order.startswith("/"):
            open(options.order, "w").close()
            while os.path.exists(options.order):
                time.sleep(0.02)
        return {"label": self.labels[output.argmax()], "pid": os.getpid()}
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("shared"))
    folder.write("handlers/obedient.py", HANDLER)
    folder.define_colours(handler="obedient", workers="auto", batchSize=1)
    folder.build("colours")
    archive = Archive.read(folder.archive("colours"))
    for name in [*NAMES, "unmeasured", "busy"]:
        copy_as(archive, name, folder.project.store)
    copy_as(archive, "pinned", folder.project.store, sleep="never")
    unwilling = {"handler/__init__.py": HANDLER.replace("may_share_process = True", "")}
    copy_as(archive, "unwilling", folder.project.store, lambda: unwilling)
    archive.path.unlink()
    with folder.serving():
        pass  # the next start leaves the checked models asleep
    with folder.serving("--allow-deploy"):
        yield Visitor(folder)


def ask(fleet, name, order="", body=None):
    body = body or plain("red")
    return fleet.http.post(f"/predictions/{name}", params={"order": str(order)}, content=body)


def pid_of(fleet, name):
    reply = ask(fleet, name).json()
    assert reply["label"] == f"{name}/red"
    return reply["pid"]


def neighbours(fleet):
    pids = {name: pid_of(fleet, name) for name in NAMES if fleet.status(name).limit}
    return next((a, b) for a, b in combinations(pids, 2) if pids[a] == pids[b])


def test_woken_models_share_a_process_for_each_core_and_keep_their_own_books(fleet):
    def use(name):
        for colour in ("red", "green", "blue") * (1 + NAMES.index(name) % 3):
            reply = ask(fleet, name, "print", plain(colour)).json()
            assert reply["label"] == f"{name}/{colour}"
        return reply["pid"]

    with ThreadPoolExecutor(len(NAMES)) as pool:
        pids = set(pool.map(use, NAMES))
    assert len(pids) == available_cores()
    assert not pids & {pid_of(fleet, "pinned"), pid_of(fleet, "unwilling")}
    for number, name in enumerate(NAMES[:3], 1):
        wait_for(lambda m=name, n=number: fleet.metric("seen_total", model_name=m) == 3 * n)
    lines = fleet.folder.call("logs", "-n", 2000).stdout.splitlines()
    printed = [line for line in lines if "printed by m1/red" in line]
    assert len(printed) == 6 and all("-m1_" in line for line in printed)
    whole = sum(psutil.Process(pid).memory_full_info().pss for pid in pids)
    shares = sum(fleet.status(name).workers[0].bytes for name in NAMES)
    assert shares == pytest.approx(whole, rel=0.3)


def test_a_busy_model_holds_up_no_neighbour_and_an_ending_one_ends_none(fleet):
    (busy, other), hold = neighbours(fleet), fleet.folder.root / "hold"
    pid = pid_of(fleet, busy)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask, fleet, busy, hold)
        wait_for(hold.exists)
        assert pid_of(fleet, other) == pid
        fleet.server.client.scale(other, 0)
        hold.unlink()
        assert held.result().json()["pid"] == pid
    assert not fleet.status(other).workers
    fleet.server.client.scale(other, 1)
    assert pid_of(fleet, other) and not fleet.status(other).restarts + fleet.status(busy).restarts


def test_a_process_needs_no_folder_of_the_archive_that_began_it(fleet, tmp_path):
    """A video is decoded by a program that is started from the runtime's files."""
    for name in NAMES:
        pid_of(fleet, name)
    folders = [fleet.status(name).folder / "servekit" for name in NAMES]
    try:
        for folder in folders:
            folder.rename(folder.with_name("gone"))
        reply = ask(fleet, NAMES[-1], body=video(tmp_path / "a.mp4", colours(("blue", 3))))
    finally:
        for folder in folders:
            folder.with_name("gone").rename(folder)
    assert reply.is_success and f"{NAMES[-1]}/blue" in reply.text


def test_a_model_whose_memory_is_not_known_wakes_in_a_process_of_its_own(fleet):
    (fleet.status("unmeasured").folder / ".working-memory.json").unlink()
    assert pid_of(fleet, "unmeasured") not in {pid_of(fleet, name) for name in NAMES}
    assert (fleet.status("unmeasured").folder / ".working-memory.json").exists()


@pytest.mark.skipif(available_cores() < 2, reason="needs a second worker")
def test_a_request_that_crashed_an_extra_worker_is_not_repeated_beside_other_models(fleet):
    pids, hold = {name: pid_of(fleet, name) for name in NAMES}, fleet.folder.root / "hold"
    assert pid_of(fleet, "busy") in pids.values()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask, fleet, "busy", hold)
        wait_for(hold.exists)
        crashing = pool.submit(ask, fleet, "busy", "crash")
        wait_for(lambda: fleet.status("busy").restarts)
        hold.unlink()
        assert held.result().is_success and crashing.result().json()["type"] == "WorkerCrashed"
    assert {name: pid_of(fleet, name) for name in NAMES} == pids


def test_a_crash_fails_only_its_own_request(fleet):
    (guilty, innocent), hold = neighbours(fleet), fleet.folder.root / "hold"
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask, fleet, innocent, hold)
        wait_for(hold.exists)
        crashed = ask(fleet, guilty, "crash")
        while not held.done():  # it is running again, and makes the file anew
            hold.unlink(missing_ok=True)
    assert crashed.json()["type"] == "WorkerCrashed"
    assert held.result().json()["label"] == f"{innocent}/red"
    pids = [pid_of(fleet, name) for name in NAMES]
    assert pids.count(pid_of(fleet, guilty)) == 1
