"""What a build reuses, records and refuses."""

import json
import zipfile

import numpy as np
import pytest

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.loaded_archive import LoadedArchive
from servekit.packaging.export.variants import OPENVINO_INT8, TORCH_FP32
from servekit.packaging.scaffold import copy_handler
from servekit.runtime.engines import Placement
from servekit.runtime.engines.network import load_network
from servekit.runtime.loader import read_record
from servekit.runtime.record import GpuOptions
from tests.support import ROOT, plain

TASK_HANDLER = """
from servekit.runtime import ImageHandler, center_crop


class Own(ImageHandler):
    task = {task!r}

    def preprocess(self, image):
        return center_crop(image, 4)

    def predict(self, batch):
        return batch

    def postprocess(self, pixels, options):
        return {reply!r}
"""
RANKING = {"predictions": [{"label": "cat", "index": 0, "score": 0.9}]}


def rewritten(archive, target, changes):
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(target, "w") as new:
        for name, data in ({n: old.read(n) for n in old.namelist()} | changes).items():
            new.writestr(name, data)
    return target


def test_only_what_changed_is_built_again(folder):
    folder.define_colours()
    first = folder.build("colours")
    assert any("torch fp32" in line and "openvino fp32" in line for line in folder.said)
    written = folder.archive("colours").stat().st_mtime_ns

    folder.write("models/colours.yaml", (folder.root / "models/colours.yaml").read_text() + "# hi")
    assert folder.build("colours").version == first.version
    assert folder.archive("colours").stat().st_mtime_ns == written

    folder.define_colours(batchSize=3)
    second = folder.build("colours")
    assert folder.said == ["the networks are unchanged, so reusing them"]

    folder.write("colours.txt", "rot\ngrün\nblau")
    third = folder.build("colours")
    assert len({first.version, second.version, third.version}) == 3
    with folder.load("colours") as model:
        assert model.answer([plain("green")])[0]["predictions"][0]["label"] == "grün"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("logits.reshape(-1)", "1 / 0", r"(?s)handlers/classifier\.py.*ZeroDivisionError"),
        ("import numpy as np", "import not_installed", "No module named 'not_installed'"),
        ("import numpy as np", "import servekit.cli", "would not be in the archive"),
        ("def setup(self)", "def setup(self", r"classifier\.py, line \d+"),
    ],
)
def test_a_broken_build_leaves_the_old_archive(folder, old, new, words):
    folder.define_colours(network={"engine": "torch"})
    folder.build("colours")
    before = folder.archive("colours").read_bytes()
    handler = copy_handler(folder.project, "classifier")
    handler.write_text(handler.read_text().replace(old, new))
    with pytest.raises(UserError, match=words):
        folder.build("colours")
    assert [path.read_bytes() for path in folder.project.store.iterdir()] == [before]


def test_a_built_in_handler_is_used_until_the_project_has_a_copy(folder):
    def handler_in_archive():
        return zipfile.Path(folder.archive("colours"), "handler/__init__.py").read_text()

    folder.define_colours(network={"engine": "torch"})
    first = folder.build("colours")
    assert not list(folder.project.handlers.iterdir())
    assert handler_in_archive() == (ROOT / "handlers/classifier.py").read_text()
    assert not any("hides" in line for line in folder.said)

    assert "handlers/classifier.py" in folder.run("copy-handler", "classifier").stdout
    changed = handler_in_archive() + "# mine\n"
    copy = folder.write("handlers/classifier.py", changed)
    assert "exists" in folder.run("copy-handler", "classifier", expect=1).stderr
    folder.build("colours")
    assert handler_in_archive() == copy.read_text() == changed
    assert "classifier.py hides the built-in handler 'classifier'" in folder.said[0]

    copy.unlink()
    assert folder.build("colours").version == first.version
    assert "Did you mean 'ocr'" in folder.run("copy-handler", "OCR", expect=1).stderr
    assert (copy_handler(folder.project, "ocr") / "tables/rules.py").is_file()


def test_a_bad_default_option_fails_the_build(folder):
    folder.define_colours(options={"topk": 3})
    with pytest.raises(UserError, match=r"colours\.yaml.*Did you mean 'top_k'"):
        folder.build("colours")


@pytest.mark.parametrize(
    ("declared", "reply", "recorded", "warning"),
    [
        ("classifier", RANKING, "classifier", None),
        (None, RANKING, None, None),
        ("clasifier", RANKING, None, "task 'clasifier'. Did you mean 'classifier'?"),
        (["classifier"], RANKING, None, "task ['classifier']"),
        ("classifier", {"verdict": "fine"}, None, "reply has another shape"),
        ("ocr", RANKING, None, "reply has another shape"),
    ],
)
def test_a_task_is_recorded_only_if_it_exists_and_fits(folder, declared, reply, recorded, warning):
    folder.write("handlers/own.py", TASK_HANDLER.format(task=declared, reply=reply))
    folder.define("own", handler="own")
    assert folder.build("own").task == recorded
    assert [warning in line for line in folder.said] == ([True] if warning else [])
    with folder.load("own") as model:
        assert model.record.task == recorded
        assert model.answer([plain("red")]) == [reply]


def test_linked_folders_are_packed_and_hidden_files_are_not(folder):
    folder.write("handlers/own.py", TASK_HANDLER.format(task=None, reply={}))
    for name in ("data/a.txt", "data/.secret", "data/__pycache__/a.pyc", "elsewhere/b.txt"):
        folder.write(name, "first")
    (folder.root / "data/linked").symlink_to(folder.root / "elsewhere")
    folder.define("own", handler="own", files=["data"])
    first = folder.build("own")
    with zipfile.ZipFile(folder.archive("own")) as mar:
        packed = {name for name in mar.namelist() if name.startswith("files/") or ".pyc" in name}
    assert packed == {"files/data/a.txt", "files/data/linked/b.txt"}
    folder.write("elsewhere/b.txt", "second")
    assert folder.build("own").version != first.version


def test_the_archive_records_what_went_in(checkout):
    record = Archive.read(checkout.archive("resnet18")).record
    network = record.networks["model"]
    assert (record.format, network.weights) == (5, "hf:timm/resnet18.a1_in1k")
    assert (len(network.revision), len(network.sha256)) == (40, 64)
    assert (network.reference, network.tuned) == (TORCH_FP32, OPENVINO_INT8)
    assert record.built_with["torch-model-archiver"] == "0.12.0"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"servekit.json": json.dumps({"format": 99})}, "upgrade servekit"),
        ({"../outside.py": ""}, "points outside"),
    ],
)
def test_archives_that_cannot_be_loaded(zoo, tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        LoadedArchive(rewritten(zoo.archive("colours"), tmp_path / "other.mar", changes))


def test_an_engine_that_is_wrong_where_it_is_loaded_gives_way_to_torch(checkout, tmp_path):
    Archive.read(checkout.archive("resnet18")).extract(tmp_path)
    folder, record = tmp_path / "networks/model", read_record(tmp_path).networks["model"]
    assert (
        str(load_network(folder, record, "auto", GpuOptions(), Placement(threads=1)))
        == "openvino int8 on cpu"
    )
    probe = dict(np.load(folder / "probe.npz"))
    np.savez(folder / "probe.npz", **probe | {"output": probe["output"][:, ::-1]})
    assert (
        str(load_network(folder, record, "auto", GpuOptions(), Placement(threads=1)))
        == "torch fp32 on cpu"
    )
