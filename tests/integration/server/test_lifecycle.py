"""Starting and stopping real servers."""

import signal
import socket

import httpx
import pytest

from servekit.server.launch import find_java
from tests.foreign import foreign
from tests.support import free_port, plain, processes_in, running, wait_for

# Works in the build's trial, and fails in a TorchServe worker.
PICKY_HANDLER = """
import os
from servekit.runtime import ImageHandler

def fail_if(stage):
    if os.environ.get("FAIL_IN") == stage:
        import a_missing_library
    if os.environ.get("CRASH_IN") == stage:
        os.abort()

fail_if("import")

class Picky(ImageHandler):
    def preprocess(self, image):
        fail_if("request")
        return [0]

    def predict(self, batch):
        return batch

    def postprocess(self, output, options):
        return {}
"""


def ask(port, **arguments):
    url = f"http://127.0.0.1:{port}/predictions/colours"
    return httpx.post(url, content=plain("blue"), trust_env=False, timeout=60, **arguments)


def assert_nothing_is_left(folder, processes):
    assert len(processes) > 1
    assert not running(processes)
    left = {path.name for path in folder.project.state.iterdir()}
    assert left == {"logs", "server.lock", "start.lock", "unpacked"}


def test_two_folders_serve_side_by_side_and_stop_alone(built, server):
    port = free_port()
    built.run("serve", "--detach", "--port", port)
    assert ask(port).json()["predictions"][0]["label"] == "blue"
    assert "already running" in built.serve(expect=1).stderr
    processes = built.server_processes()
    assert "-Xmx1g" in processes[0].cmdline()

    built.run("stop")
    assert_nothing_is_left(built, processes)
    assert server.client.predict("colours", plain("red"))["predictions"][0]["label"] == "red"
    assert "No server is running" in built.call("stop").stdout
    built.call("status", expect=1)


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGTERM while starting"])
def test_a_foreground_server_leaves_nothing_behind(folder, ending):
    with folder.start("serve", foreign(folder, "one"), "--port", free_port()) as serve:
        awaited = "Starting" if "starting" in ending else "Ready"
        assert any(line.startswith(awaited) for line in serve.stdout)
        wait_for(lambda: len(folder.server_processes()) > 1)
        processes = folder.server_processes()
        serve.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGTERM)
        assert (serve.wait(60) == 0) == (ending == "Ctrl-C")
    assert_nothing_is_left(folder, processes)


@pytest.mark.parametrize("offset", range(3))
def test_a_taken_port_is_named(built, offset):
    port = free_port()
    with socket.create_server(("127.0.0.1", port + offset)):
        done = built.call("serve", "--port", port, expect=1)
    assert f"Port {port + offset} " in done.stderr


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"FAIL_IN": "import"}, "No module named 'a_missing_library'"),
        ({"CRASH_IN": "request"}, "picky failed to load: it was ended by signal 6"),
    ],
)
def test_a_failing_worker_ends_serve_with_its_error(folder, variables, words):
    folder.write("handlers/picky.py", PICKY_HANDLER)
    folder.define("picky", handler="picky", workers=1)
    folder.build("picky")
    done = folder.serve(expect=1, **variables)
    assert words in done.stderr
    assert "Ready" not in done.stdout
    assert not (folder.project.state / "server.json").exists()


def test_missing_java_and_damaged_archives_are_explained(built):
    assert "needs Java 17" in built.serve(expect=1, PATH="", JAVA_HOME="").stderr
    built.write("model_store/colours.mar", built.archive("colours").read_bytes()[:1000])
    assert "colours.mar can't be read" in built.serve(expect=1).stderr


def test_an_archive_built_elsewhere_is_served(folder):
    with folder.serving(folder.build_foreign()):
        assert "echo (version 2): ready" in folder.call("status", "echo", "--ready").stdout
        assert "hello" in folder.call("predict", "echo", folder.write("a.png", plain("red"))).stdout


def test_a_java_with_no_compiler_is_refused_with_what_to_install(built):
    # The real Java, but asked for a module that it lacks.
    script = f'[ "$2" = -m ] && set -- -m absent/Main\nexec {find_java()} "$@"'
    built.write("jre/bin/java", f"#!/bin/sh\n{script}").chmod(0o755)
    variables = {"JAVA_HOME": str(built.root / "jre"), "XDG_CACHE_HOME": str(built.root)}
    assert "Install a JDK" in built.serve(expect=1, **variables).stderr
    assert not processes_in(built.root)
