"""Unpacking archives once, leaving out what this machine does not run, and pruning."""

import io
import json
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.runtime.clock import Clock
from servekit.runtime.engines import Placement
from servekit.runtime.loader import assemble, load_networks, read_record
from servekit.server.archives.unpacking import prune, unpack
from tests.foreign import foreign
from tests.released import write_archive
from tests.support import plain

TORCH_GRAPH = "networks/model/fp32.pt2"


@pytest.fixture
def colours(folder, zoo):
    return Path(shutil.copy(zoo.archive("colours"), folder.root))


@pytest.fixture
def falls_back(colours):
    """An archive whose fast engine fails its start-up check."""
    with zipfile.ZipFile(colours) as mar:
        probe = dict(np.load(io.BytesIO(mar.read("networks/model/probe.npz"))))
    np.savez(wrong := io.BytesIO(), **probe | {"output": -probe["output"]})
    changed = {"networks/model/probe.npz": wrong.getvalue()}
    return Archive.read(colours).copy_with(changed, colours.with_name("falls-back.mar")).path


def load(unpacked):
    record = read_record(unpacked)
    return assemble(unpacked, record, load_networks(unpacked, record, Placement(threads=1)))


def engine_and_label(unpacked):
    pipeline = load(unpacked)
    (reply,) = pipeline.run([pipeline.read_body(plain("blue"))], Clock())
    return str(pipeline.handler.networks["model"]), json.loads(reply.body)["predictions"][0][
        "label"
    ]


def missing_files(archive, unpacked):
    return [name for name in Archive.read(archive).checksums() if not (unpacked / name).exists()]


def folders(folder):
    parent = folder.project.state / "unpacked"
    return {path for path in parent.iterdir() if path.is_dir() and path.name != ".index"}


def test_only_what_this_machine_runs_is_unpacked(folder, colours):
    unpacked = unpack(folder.project, colours, has_gpu=False)
    assert engine_and_label(unpacked) == ("openvino fp32 on cpu", "blue")
    assert missing_files(colours, unpacked) == [TORCH_GRAPH]
    assert missing_files(colours, unpack(folder.project, colours, has_gpu=True)) == []


def test_old_and_foreign_archives_are_unpacked_whole(folder, colours):
    old = write_archive(folder.root / "old.mar", "a6172f1/archive.txt")
    record = Archive.read(colours).record.model_dump_json()  # it names OpenVINO as the engine
    old = Archive.read(old).copy_with({"servekit.json": record}, folder.root / "old-2.mar").path
    for archive in (old, foreign(folder, "hello")):
        assert missing_files(archive, unpack(folder.project, archive, False)) == []


def test_a_fallback_gets_its_graph_even_after_the_archive_is_removed(folder, falls_back):
    unpacked = unpack(folder.project, falls_back, False)
    assert not (unpacked / TORCH_GRAPH).exists()
    falls_back.unlink()
    assert engine_and_label(unpacked) == ("torch fp32 on cpu", "blue")


def test_a_handler_can_ask_for_a_file_that_was_left_out(folder, colours):
    handler = load(unpack(folder.project, colours, False)).handler
    with zipfile.ZipFile(colours) as mar:
        assert handler.file("fp32.pt2").read_bytes() == mar.read(TORCH_GRAPH)


def test_a_fallback_never_takes_the_graph_of_an_overwritten_archive(folder, falls_back):
    unpacked = unpack(folder.project, falls_back, False)
    copy = Path(shutil.copy(falls_back, folder.root / "copy.mar"))
    Archive.read(copy).copy_with({TORCH_GRAPH: "other weights"}, falls_back)
    with pytest.raises(RuntimeError, match="the archive was overwritten"):
        load(unpacked)
    assert unpack(folder.project, copy, False) == unpacked
    assert engine_and_label(unpacked) == ("torch fp32 on cpu", "blue")


def test_an_archive_that_cannot_be_linked_is_unpacked_whole(folder, colours, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    assert missing_files(colours, unpack(folder.project, colours, False)) == []


def test_an_unchanged_archive_is_not_opened_again(folder, colours, monkeypatch):
    first = unpack(folder.project, colours, False)
    monkeypatch.delattr(zipfile, "ZipFile")
    assert unpack(folder.project, colours, False) == first


def test_a_change_that_keeps_the_size_and_mtime_is_noticed(folder):
    archive = foreign(folder, "one")
    first, before = unpack(folder.project, archive, False), archive.stat()
    foreign(folder, "two", path=archive.name)
    os.utime(archive, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert archive.stat().st_size == before.st_size
    assert '"two"' in (unpack(folder.project, archive, False) / "echo.py").read_text()
    assert '"one"' in (first / "echo.py").read_text()


def test_deleted_state_is_unpacked_again(folder, colours):
    for deleted in (unpack(folder.project, colours, False), folder.project.state):
        shutil.rmtree(deleted)
        assert missing_files(colours, unpack(folder.project, colours, False)) == [TORCH_GRAPH]


@pytest.mark.parametrize("fault", ["left-out part", "cut short", "escaping name", "missing"])
def test_a_broken_archive_is_named_and_leaves_nothing(folder, colours, fault):
    broken, data = folder.root / "broken.mar", bytearray(colours.read_bytes())
    if fault == "left-out part":
        with zipfile.ZipFile(colours) as mar:
            data[mar.getinfo(TORCH_GRAPH).header_offset + 200] ^= 1
        broken.write_bytes(data)
    elif fault == "cut short":
        broken.write_bytes(data[:-100])
    elif fault == "escaping name":
        Archive.read(colours).copy_with({"../outside.py": ""}, broken)
    intact = unpack(folder.project, colours, False)
    with pytest.raises(UserError, match=r"broken\.mar"):
        unpack(folder.project, broken, False)
    assert folders(folder) == {intact}
    assert not list(folder.root.rglob("outside.py"))


def test_threads_that_unpack_at_once_share_one_whole_folder(folder, colours):
    def unpack_and_list(_):
        unpacked = unpack(folder.project, colours, False)
        return unpacked, *missing_files(colours, unpacked)

    with ThreadPoolExecutor(6) as pool:
        ((unpacked, missing),) = set(pool.map(unpack_and_list, range(6)))
    assert (folders(folder), missing) == ({unpacked}, TORCH_GRAPH)


def test_pruning_spares_the_folders_in_use_and_those_of_unchanged_archives(folder):
    used, unchanged, rebuilt = (unpack(folder.project, foreign(folder, n), False) for n in "abc")
    rebuilt.with_name(f".{rebuilt.name}-killed").mkdir()
    (folder.root / "a.mar").unlink()
    foreign(folder, "longer", path="c.mar")
    prune(folder.project, [used])
    assert folders(folder) == {used, unchanged}
