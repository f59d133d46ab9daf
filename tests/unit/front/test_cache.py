"""The cache of the front's compiled classes."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from servekit.front import build as front
from servekit.front.cache import cached


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/servekit/front"


def test_concurrent_starts_build_once_in_a_private_folder(cache):
    build = Mock(side_effect=lambda: time.sleep(0.1) or b"classes")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cached, ["key"] * 4, [build] * 4)) == {b"classes"}
    assert build.call_count == 1
    assert cache.stat().st_mode & 0o777 == 0o700


def test_a_damaged_entry_is_built_again(cache):
    cached("key", lambda: b"first")
    (cache / "key").write_bytes((cache / "key").read_bytes()[:-1])
    assert cached("key", lambda: b"second") == cached("key", lambda: b"third") == b"second"


def test_a_folder_that_others_can_write_is_not_used(cache, monkeypatch):
    cached("key", lambda: b"old")
    cache.chmod(0o777)
    assert cached("key", lambda: b"new") == b"new"
    cache.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    assert cached("key", lambda: b"new") == b"new"


def test_a_cache_that_cannot_be_made_is_skipped(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert cached("key", lambda: b"classes") == b"classes"


@pytest.mark.parametrize("changed", ["Front.java", "torchserve.jar", "version"])
def test_a_new_source_jar_or_java_is_compiled_again(folder, monkeypatch, changed):
    _, jar, version = (
        folder.write(name, "1") for name in ("Front.java", "torchserve.jar", "version")
    )
    (java := folder.write("java", f"#!/bin/sh\ncat {version} >&2")).chmod(0o755)
    monkeypatch.setattr(front, "SOURCES", folder.root)
    monkeypatch.setattr(front, "_build", Mock(side_effect=[b"first", b"second"]))
    assert [front.front_jar(str(java), jar) for _ in range(2)] == [b"first"] * 2
    folder.write(changed, "2")
    assert front.front_jar(str(java), jar) == b"second"
