"""The installed package: its wheel, its imports, its warnings and its lack of telemetry."""

import sys
import zipfile

import pytest

from tests.support import ROOT, Folder, free_port, plain

TINY = {"size": 32, "resize": "stretch"}


def imported_by(done):
    """The modules that a command imported, if it ran with PYTHONPROFILEIMPORTTIME."""
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("command", ["--help", "status"])
def test_quick_commands_never_import_torch(zoo, server, command):
    imported = imported_by(zoo.run(command, PYTHONPROFILEIMPORTTIME="1"))
    assert "typer" in imported
    assert not imported & {"torch", "openvino", "locust"}


@pytest.mark.parametrize("arguments", [["serve", "--port", "x"], ["predict"], ["nothing"]])
def test_wrong_usage_exits_2(folder, arguments):
    assert "Usage" in folder.run(*arguments, expect=2).stderr


def test_init_overwrites_nothing(folder):
    folder.write("config.properties", "mine")
    assert "nothing was written" in folder.run("init", ".", expect=1).stderr
    assert folder.project.config.read_text() == "mine"


def test_a_build_opens_no_connection_and_leaves_no_telemetry_id(folder):
    network = {"weights": "random", "architecture": "test_resnet", "preprocess": TINY}
    folder.define("quiet", network | {"precision": "int8"})
    # Python imports this at start-up, in child processes too. It stops what it sees.
    spy = folder.write(
        "spy/sitecustomize.py",
        "import sys\n"
        "def spy(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo', 'urllib.Request'):\n"
        "        print('CONNECTING', arguments, file=sys.stderr, flush=True)\n"
        "        raise OSError\n"
        "sys.addaudithook(spy)\n"
        "print('spying', file=sys.stderr)\n",
    )
    (home := folder.root / "home").mkdir()
    # These libraries keep quiet by themselves where CI is set, and our own switches are inherited.
    unset = "CI TF_BUILD JENKINS_URL NNCF_CI OPENVINO_TELEMETRY_OPTOUT"
    command = f"unset {unset}; servekit archive quiet"
    done = folder.shell(command, HOME=str(home), PYTHONPATH=str(spy.parent))
    assert "calibrating int8" in done.stdout
    assert "spying" in done.stderr
    assert "CONNECTING" not in done.stderr
    assert not (home / "intel").exists()


def test_the_wheel_alone_starts_a_project_that_builds(tmp_path):
    outside = Folder(tmp_path)
    outside.shell(f"cd {ROOT} && hatchling build -t wheel -d {tmp_path}")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"servekit"}
        for name in (
            "server/log4j2.xml",
            "front/http/Connection.java",
            "api/openapi.yaml",
            "api/ui/page.js",
            "tasks/ocr/reply.yaml",
            "bench/report/report.html.j2",
        ):
            assert f"servekit/{name}" in wheel.namelist()
        wheel.extractall(site := tmp_path / "site")

    def python(folder, *arguments):
        return folder.shell([sys.executable, *arguments], PYTHONPATH=str(site)).stdout

    assert str(site) in python(outside, "-c", "import servekit; print(servekit.__file__)")
    python(outside, "-m", "servekit", "init", "my project, new")
    project = Folder(tmp_path / "my project, new")
    assert (project.root / "samples/cat.jpg").exists()
    assert (project.root / "loadtests/locustfile.py").exists()
    project.define_colours(network={"engine": "torch"})
    make = ["make", "archive", "MODELS=colours"]
    environment = {"PYTHONPATH": str(site), "PYTHONPROFILEIMPORTTIME": "1"}
    built, repeated = (project.shell(make, **environment) for _ in range(2))
    assert "model_store/colours.mar" in built.stdout
    # A build imports only the slow libraries that its weights need.
    assert imported_by(built) & {"torch", "timm", "onnx"} == {"torch"}
    assert imported_by(repeated) & {"typer", "torch", "openvino"} == {"typer"}


def test_an_unreachable_hub_points_to_random_weights(folder):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder.root / "cache")}
    done = folder.run("archive", "resnet152", expect=1, **offline)
    assert "models/resnet152.yaml" in done.stderr
    assert "`weights: random`" in done.stderr


def test_random_weights_are_flagged_wherever_the_model_is_described(folder):
    network = {"weights": "random", "architecture": "test_resnet", "preprocess": TINY}
    folder.define("noise", network, workers=1, device="cpu")
    folder.build("noise")
    folder.write("labelled/random_0/a.png", plain("red"))
    for command in (
        ["archive", "noise"],
        ["evaluate", "noise", "labelled"],
        ["serve", "--detach", "--port", free_port()],
        ["status"],
        ["logs"],
        ["predict", "noise", "samples/cat.jpg"],
    ):
        done = folder.run(*command)
        assert "RANDOM WEIGHTS" in done.stdout + done.stderr, command
    assert "RANDOM WEIGHTS" in str(folder.server.client.describe("noise", ask_worker=True))
