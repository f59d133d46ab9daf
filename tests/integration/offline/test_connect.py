"""servekit.connect gives what servekit.load gives."""

import sys

import pytest
from PIL import Image

import servekit
from servekit.runtime import RequestError
from servekit.runtime.errors import OutOfTime
from tests.support import free_port, plain


def test_replies_and_errors_are_those_of_the_loaded_model_in_order(zoo, server, tmp_path):
    inputs = [plain("red"), b"no image", Image.new("RGB", (9, 9), "blue"), tmp_path / "missing.png"]
    inputs += [
        plain("red")[:60],
        plain("red", (3000, 3000)),
        *(plain((n, 99, 0)) for n in range(0, 250, 5)),
    ]

    def outcomes(model, **options):
        replies = model.predict_many(inputs, return_errors=True, **options)
        return [(type(e), str(e)) if isinstance(e, Exception) else e for e in replies]

    with (
        servekit.load(zoo.archive("colours")) as loaded,
        servekit.connect("colours", server.state.inference_url) as served,
    ):
        assert (served.name, served.version) == (loaded.name, loaded.version)
        for options in ({}, {"top_k": 1}, {"top_k": None}):
            assert outcomes(served, **options)[::2] == outcomes(loaded, **options)[::2]
        assert outcomes(served) == outcomes(loaded)
        with pytest.raises(RequestError, match="top_k"):
            served.predict(inputs[0], top_kk=1)
    with pytest.raises(ValueError, match="closed"):
        served.predict(inputs[0])


def test_a_missing_model_or_server_is_named(server):
    with pytest.raises(servekit.UserError, match="can't serve colors"):
        servekit.connect("colors", server.state.inference_url)
    with pytest.raises(servekit.UserError, match="No answer from"):
        servekit.connect("colours", f"127.0.0.1:{free_port()}")


def test_a_full_queue_is_waited_for_within_the_deadline(fragile):
    slow = [plain((4, 0, 0))] * 16  # the queue holds 8
    with fragile.serving() as server:
        with servekit.connect("fragile", server.state.inference_url) as model:
            assert list(model.predict_many(slow)) == [{"red": 4}] * 16
        assert server.client.status().defaults["fragile"].refusals["queue_full"]
        with servekit.connect("fragile", server.state.inference_url, deadline=0.5) as model:
            assert isinstance(list(model.predict_many(slow, return_errors=True))[-1], OutOfTime)


def test_it_finds_its_folders_server_and_imports_no_engine(zoo, server):
    zoo.write("red.png", plain("red"))
    program = "import servekit, sys\n"
    program += "print(servekit.connect('colours').predict('red.png'), [*sys.modules])"
    printed = zoo.shell([sys.executable, "-c", program]).stdout
    assert "'label': 'red'" in printed
    assert not {"'torch',", "'openvino',"} & set(printed.split())
