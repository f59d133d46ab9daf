"""One fault does not stop the fleet."""

import resource
import shutil
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.front import Visitor, puppet
from tests.in_process import QuickFolder
from tests.support import free_port, processes_in, wait_for

HEALTH = ("live", "ready", "serving", "started")


def failing(visitor):
    return {name for name in HEALTH if visitor.http.get(f"/v2/health/{name}").is_error}


def test_healthy_models_are_served_and_the_others_join_once_mended(folder):
    whole = {name: puppet(folder, name).read_bytes() for name in ("good", "cut", "torn", "unlucky")}
    folder.write("model_store/cut.mar", whole["cut"][:100])
    folder.write("model_store/torn.mar", whole["torn"].replace(b"licence", b"license"))
    broken = folder.write("unlucky.broken", "")
    error = folder.serve(expect=1).stderr
    for words in ("cut.mar can't be read", "torn.mar is damaged", "unlucky failed to load"):
        assert words in error
    assert "The other models are being served" in error
    visitor = Visitor(folder)
    assert visitor.ask("good").is_success
    assert failing(visitor) == {"ready", "started"}  # so a rolling update halts
    assert "cut.mar can't be read" in folder.call("status", "--ready", expect=1).stdout

    broken.unlink()
    for name in ("cut", "torn"):
        folder.write(f"model_store/{name}.mar", whole[name])
    wait_for(lambda: not failing(visitor))
    assert [visitor.ask(name).text for name in whole] == [f"{name} hello" for name in whole]

    folder.stop()
    folder.write("model_store/cut.mar", b"")
    folder.serve(expect=1)
    visitor = Visitor(folder)
    assert failing(visitor) == {"ready"}  # so a restart is no outage
    for name in ("good", "torn", "unlucky"):
        assert "serving" not in failing(visitor)
        visitor.server.client.scale(name, 0)
    assert "serving" in failing(visitor)
    folder.stop()
    wait_for(lambda: not processes_in(folder.root))


@pytest.fixture(scope="module")
def sleepy(tmp_path_factory):
    """Its models are asleep, and it may open only 1,024 files."""
    folder = QuickFolder.create(tmp_path_factory.mktemp("faults"))
    for number in range(9):
        puppet(folder, f"m{number}")
    with folder.serving():
        pass
    folder.shell(f"ulimit -n 1024; servekit serve --detach --allow-deploy --port {free_port()}")
    yield Visitor(folder)
    folder.stop()


def helper(visitor, name):
    children = psutil.Process(visitor.server.state.pid).children()
    return next((each for each in children if f"servekit.{name}" in each.cmdline()), None)


def test_a_frozen_fork_server_is_replaced(sleepy):
    assert sleepy.ask("m3").is_success
    (frozen := helper(sleepy, "forkserver")).suspend()
    assert sleepy.ask("m0").is_success
    assert helper(sleepy, "forkserver") != frozen


def test_a_frozen_supervisor_fails_liveness(sleepy):
    (frozen := helper(sleepy, "supervisor")).suspend()
    try:
        wait_for(lambda: "live" in failing(sleepy), 25)
        assert sleepy.http.get("/v2/health/live").json()["stalled"] == ["the supervisor"]
    finally:
        with suppress(psutil.NoSuchProcess):
            frozen.resume()
    wait_for(lambda: not failing(sleepy))


def test_deleted_folders_are_unpacked_again(sleepy):
    shutil.rmtree(sleepy.folder.project.state / "unpacked")
    assert sleepy.ask("m1").text == "m1 hello"
    wait_for(sleepy.status("m8").folder.exists)


def test_idle_connections_give_way_to_new_ones(sleepy):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    address = sleepy.url.host, sleepy.url.port
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(1500)]
        assert Visitor(sleepy.folder).ask("m2", timeout=20).is_success
        assert idle[0].recv(1) == b""
        idle[-1].sendall(b"GET /ping HTTP/1.1\r\n\r\n")
        assert idle[-1].recv(12) == b"HTTP/1.1 200"
