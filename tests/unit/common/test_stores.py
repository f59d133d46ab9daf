"""Reading stores.yaml."""

import importlib.util

import pytest

from servekit.common.errors import UserError
from servekit.common.stores import read_stores
from servekit.server.archives.downloads import find_archive
from tests.support import code_blocks


@pytest.mark.parametrize(
    ("text", "written", "words"),
    [
        ("a:\n  url: x\n  secret: hunter2", "a:m", "go under `options`"),
        ("a:\n  url: x\n  options: {secret: 'hunter2}", "a:m", "not valid YAML"),
        ("a: {url: x}\na: {url: y}", "a:m", "line 2"),
        ("vision: {url: x}", "vison:m", "Did you mean 'vision'"),
        ("a: {url: x}", "a:m#sha256=abc", "64 hexadecimal"),
        ("", "nothing://bucket/m.mar", "Protocol not known"),
    ],
)
def test_mistakes_are_explained_without_quoting_a_secret(folder, text, written, words):
    folder.write("stores.yaml", text)
    with pytest.raises(UserError, match=words) as raised:
        find_archive(folder.project, written, print)
    assert "hunter2" not in str(raised.value)


@pytest.mark.skipif(bool(importlib.util.find_spec("adlfs")), reason="the extra is installed")
def test_a_missing_extra_is_named(folder):
    with pytest.raises(UserError, match=r"\[azure\]"):
        find_archive(folder.project, "az://models/m.mar", print)


def test_the_docs_file_reads(folder):
    folder.write("stores.yaml", code_blocks("docs/stores.md", "yaml")[0])
    assert len(read_stores(folder.project)) > 2
