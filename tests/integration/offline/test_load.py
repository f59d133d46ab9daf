"""servekit.load, and the promise that all four ways give the same answers."""

import io
import itertools
import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import servekit
from servekit.common.samples import sample
from servekit.runtime import BadRequest, CorruptImage, HandlerError, RequestError, UnsupportedImage
from tests.integration.offline.test_batch import lines_of
from tests.integration.offline.test_stream import consuming, outputs
from tests.support import COLOURS, code_blocks, encoded, plain, wait_for


def best(reply):
    return reply["predictions"][0]["label"]


@pytest.fixture(scope="module")
def colours(zoo):
    with servekit.load(zoo.archive("colours")) as model:
        yield model


@pytest.mark.parametrize(("name", "options"), [("resnet18", {"top_k": 2}), ("ocr", {})])
def test_rest_batch_stream_and_load_agree(
    name, options, real, checkout, real_http, broker, folder, tmp_path
):
    cat = sample("cat.jpg")
    files = {"cat.jpg": cat, "receipt.png": sample("receipt.png"), "cut.jpg": cat[:300]}
    files["text.png"] = b"plain text"
    for file, data in files.items():
        (tmp_path / file).write_bytes(data)
    url, archive = f"/models/{name}/invoke", checkout.archive(name)
    served = {
        f: real_http.post(url, content=data, params=options).json() for f, data in files.items()
    }
    assert [reply.get("code") for reply in served.values()] == [None, None, 400, 415]

    with servekit.load(archive) as model:
        replies = model.predict_many(files.values(), return_errors=True, **options)
        loaded = [each.as_json() if isinstance(each, RequestError) else each for each in replies]
    flags = [f"--option={key}={value}" for key, value in options.items()]
    out, pattern = tmp_path / "out.jsonl", tmp_path / "*.??g"
    folder.call("batch", archive, pattern, "--out", out, "--workers", 1, *flags)
    lines = [lines_of(real, out)[str(tmp_path / file)] for file in files]
    broker.add("in", [{"id": file, "image": data} | options for file, data in files.items()])
    with consuming(real, name, broker):
        wait_for(lambda: broker.client.xlen("out") == len(files))
    messages = [outputs(broker)[file] for file in files]

    assert loaded == list(served.values())
    for answers in (lines, messages):
        assert [each.get("result") or each["error"] for each in answers] == loaded


def test_bytes_paths_and_pil_images_of_any_mode(colours, tmp_path):
    (path := tmp_path / "green.png").write_bytes(plain("green"))
    green = Image.open(path)
    inputs = [path.read_bytes(), bytearray(path.read_bytes()), path, str(path), green]
    assert len({json.dumps(colours.predict(each)) for each in inputs}) == 1
    modes = [green.convert(mode) for mode in ("P", "RGBA", "CMYK", "YCbCr")]
    assert [best(each) for each in colours.predict_many(modes)] == ["green"] * 4
    assert len(colours.predict(green, top_k=1)["predictions"]) == 1


def test_errors_are_the_runtimes_classes(colours):
    cut = encoded(Image.effect_noise((200, 200), 50))[:2000]
    for image, options, error in [
        (b"text", {}, UnsupportedImage),
        (cut, {}, CorruptImage),
        (Image.open(io.BytesIO(cut)), {}, CorruptImage),
        (plain("red"), {"topk": 1}, BadRequest),
        ("missing.jpg", {}, FileNotFoundError),
        ([1, 2], {}, TypeError),
    ]:
        with pytest.raises(error):
            colours.predict(image, **options)
    with pytest.raises(TypeError, match="iterable"):
        colours.predict_many("cat.jpg")


def test_predict_many_is_lazy_and_raises_in_turn(colours):
    taken = []
    endless = (taken.append(each) or plain(each) for each in itertools.cycle(COLOURS))
    replies = colours.predict_many(endless)
    assert not taken
    assert [best(each) for each in itertools.islice(replies, 3)] == COLOURS
    assert len(taken) < 3 + colours._record.batch_size
    replies = colours.predict_many([plain("red"), b"text"])
    assert best(next(replies)) == "red"
    with pytest.raises(UnsupportedImage):
        next(replies)


def test_threads_share_a_model(colours):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(colours.predict, map(plain, COLOURS * 40))
        assert list(map(best, replies)) == COLOURS * 40


def test_two_handlers_of_one_module_name_load_side_by_side_and_close(zoo, colours):
    before = set(sys.modules)
    with servekit.load(zoo.archive("fragile")) as fragile:  # each is handler/__init__.py
        assert isinstance(fragile, servekit.Model)
        assert (fragile.predict(plain("red")), best(colours.predict(plain("red")))) == (
            {"red": 255},
            "red",
        )
        with pytest.raises(HandlerError) as raised:
            fragile.predict(plain((1, 0, 0)))
        assert isinstance(raised.value.__cause__, KeyError)
        unpacked = fragile._loaded._folder
    assert not unpacked.exists()
    assert not [name for name in set(sys.modules) - before if "servekit_handler" in name]
    with pytest.raises(ValueError, match="closed"):
        fragile.predict(plain("red"))


def test_an_entry_that_points_outside_is_refused(zoo, tmp_path):
    (path := tmp_path / "other.mar").write_bytes(zoo.archive("colours").read_bytes())
    with zipfile.ZipFile(path, "a") as mar:
        mar.writestr("../outside.txt", "")
    with pytest.raises(servekit.UserError, match="points outside"):
        servekit.load(path)


def test_the_docs_program_runs_with_no_java(checkout):
    program = code_blocks("docs/offline.md", "python")[0]
    printed = checkout.shell([sys.executable, "-c", program], PATH="", JAVA_HOME="").stdout
    assert "SAMPLE BAKERY" in printed
