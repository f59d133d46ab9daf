"""Writing result.json, and reading every released format of it."""

import errno
import json
import os

import pytest

from servekit.bench.analysis.result import read_result
from servekit.bench.report.saving import save
from tests.support import ROOT


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/saved/result-*")), ids=lambda path: path.stem
)
def test_every_released_format_opens_whole(path):
    stored, opened = json.loads(path.read_text()), read_result(path).model_dump(mode="json")
    assert without_new_keys(opened, stored) == stored


def without_new_keys(opened, stored):
    if isinstance(stored, dict):
        return {key: without_new_keys(opened[key], stored[key]) for key in stored}
    if isinstance(stored, list):
        return [without_new_keys(*pair) for pair in zip(opened, stored, strict=True)]
    return opened


@pytest.mark.parametrize("whole_files", [0, 1, 2])
def test_a_full_disk_leaves_no_partial_file(tmp_path, monkeypatch, whole_files):
    room = [None] * whole_files

    def fsync(_):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="The disk is full"):
        save(tmp_path, read_result(ROOT / "tests/saved/result-format-1.json"), [])
    left = {path.name for path in tmp_path.iterdir()}
    assert left == set(["samples.jsonl", "result.json"][:whole_files])
