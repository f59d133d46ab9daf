"""deploy, rollback and the graceful stop, on real servers. test_drills.py adds the load."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from servekit.common.errors import UserError
from servekit.server.archives.selection import Selection
from servekit.server.monitoring.readiness import answer_example, wait_until_ready
from servekit.server.process import Server
from servekit.server.staging import example_path
from tests.foreign import foreign
from tests.in_process import QuickFolder
from tests.support import free_port, wait_for


def ask(folder, body="hello", model="echo"):
    return folder.server.client.predict(model, str(body).encode())


def hold_two(folder, pool):
    """Send a request that runs until the returned file is removed, and queue another behind it."""
    client, hold = folder.server.client, folder.root / "hold"
    running = pool.submit(client.predict, "echo", bytes(hold))
    wait_for(hold.exists)
    queued = pool.submit(client.predict, "echo", b"hello")
    wait_for(lambda: client.describe("echo")["jobQueueStatus"]["pendingRequests"])
    return hold, [running, queued]


def test_deploys_drain_survive_interruption_and_restart_and_go_back(folder):
    foreign(folder, "one", path="model_store/echo.mar")
    folder.configure('models={"echo": {"1.0": {"batchSize": 3}}}')
    with ThreadPoolExecutor() as pool, folder.serving("--allow-deploy") as server:
        assert "no version before" in folder.call("rollback", "echo", expect=1).stderr
        foreign(folder, "two", path="model_store/echo.mar")  # the only file of the first is gone
        hold, requests = hold_two(folder, pool)
        with folder.start("deploy", "echo") as deploy:
            assert any(line.startswith("Draining") for line in deploy.stdout)
            assert "Another deploy" in folder.call("rollback", "echo", expect=1).stderr
            deploy.kill()
        assert ask(folder) == "two"
        assert "still busy" in folder.call("deploy", "echo", "--grace", 1, expect=1).stderr
        assert "Rolled back" in folder.call("rollback", "echo").stdout  # to one that is still busy
        assert "still busy" in folder.call("deploy", "echo", "--grace", 1, expect=1).stderr
        hold.unlink()
        assert [each.result() for each in requests] == ["one", "one"]
        assert "already the default" in folder.call("deploy", "echo").stdout
        assert [each["batchSize"] for each in server.client.versions("echo")] == [3]

        mute = foreign(folder, "mute", path="model_store/echo.mar")
        done = folder.call("deploy", mute, "--example", folder.write("try", "try me"), expect=1)
        assert "I load, but I never answer" in done.stderr
        assert "is still serving" in done.stderr
        wait_for(lambda: len(server.process_ids()) == 4)  # the JVM, its 2 helpers and a worker
        slow = foreign(folder, "slow", model="other", handler="import time; time.sleep(60)")
        with folder.start("deploy", slow) as deploy:
            wait_for(lambda: "other" in server.client.list_models())
            deploy.kill()
        folder.call("deploy", foreign(folder, "new", model="other"))
        assert ask(folder, model="other") == "new"

    done = folder.serve("echo", "--allow-deploy")
    assert "served as it was deployed" in done.stderr
    assert (ask(folder), ask(folder, model="other")) == ("two", "new")
    assert folder.server.client.describe("echo")["batchSize"] == 3
    assert "Rolled back to echo 1.0" in folder.call("rollback", "echo").stdout
    assert ask(folder) == "one"
    assert len(list((folder.project.state / "deployed").glob("*.mar"))) == 2

    def at_restart(forget):
        return Selection(folder.project, ["echo"], forget, lambda _: None).archives

    assert [each.version for each in at_restart(False)] == ["1.0", "1.0"]
    assert [each.path for each in at_restart(True)] == [mute]
    mute.write_bytes(b"cut short")
    assert at_restart(False)[0].name == "echo"


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("short-queue"))
    folder.configure("job_queue_size=1")
    foreign(folder, "one", path="model_store/echo.mar")
    yield folder
    folder.stop()


@pytest.fixture
def short_queue(shared_folder):
    """A folder whose server has a queue of one. It is started again if a test has stopped it."""
    if not Server.find(shared_folder.project):
        shared_folder.serve()
    yield shared_folder
    (shared_folder.root / "hold").unlink(missing_ok=True)


def test_deploys_are_opt_in(short_queue):
    assert "--allow-deploy" in short_queue.call("deploy", "echo", expect=1).stderr


def test_a_server_whose_queue_is_full_counts_as_ready(short_queue):
    """Clients that retry through a restart fill the queue in this way."""
    folder, server = short_queue, short_queue.server
    with ThreadPoolExecutor() as pool:
        example_path(server.state.temp, "echo").write_text("hello")
        hold, requests = hold_two(folder, pool)
        try:
            with pytest.raises(UserError, match="503"):
                ask(folder)
            with pytest.raises(UserError, match="503"):  # `stream` must not take it for an answer
                answer_example(server, "echo")
            wait_until_ready(server)
        finally:
            hold.unlink()
        assert [each.result() for each in requests] == ["one", "one"]


@pytest.mark.parametrize("how", ["stop", "SIGTERM"])
def test_a_stop_fails_readiness_and_then_waits_for_requests(folder, how):
    arguments = foreign(folder, "one"), "--port", free_port()
    with ThreadPoolExecutor() as pool, folder.start("serve", *arguments) as serve:
        assert any(line.startswith("Ready") for line in serve.stdout)
        hold, requests = hold_two(folder, pool)
        stopping = pool.submit(*((folder.run, "stop") if how == "stop" else (serve.terminate,)))
        try:
            wait_for(folder.server.is_stopping)
            assert "stopping" in folder.call("status", "--ready", expect=1).stderr
            assert not any(each.done() for each in requests)
        finally:
            hold.unlink()
        assert [each.result() for each in requests] == ["one", "one"]
        stopping.result()
        assert serve.wait(60) == 0


def test_the_grace_period_ends_a_stop(short_queue):
    folder, server = short_queue, short_queue.server
    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask, folder, hold := folder.root / "hold")  # and nothing is queued
        wait_for(hold.exists)
        assert "still busy after 1 s" in folder.call("stop", "--grace", 1).stderr
        assert running.exception()
        assert not server.is_alive()
