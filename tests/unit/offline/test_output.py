"""A batch job's output file."""

import shutil

import pytest

from servekit.common.answering import Answer
from servekit.common.errors import UserError
from servekit.offline.batch.output import Origin, open_output
from tests.support import ROOT

ORIGIN = Origin(model="colours", version="1", options={})


def assert_refused(out, origin, words):
    with pytest.raises(UserError, match=words), open_output(out, origin):
        pass


def test_a_second_batch_is_refused_and_loses_no_result(tmp_path):
    out, line = tmp_path / "out.jsonl", b'{"source":"a","result":1}\n'
    (link := tmp_path / "link.jsonl").symlink_to(out)
    with open_output(out, ORIGIN) as output:
        output.write([("a", Answer(b"1"))])
        assert_refused(out, ORIGIN, "Another batch")
        output.write([("b", Answer(b"2"))])
        output.remove({"b"})  # which replaces the file
        assert_refused(link, ORIGIN, "Another batch")
    assert out.read_bytes() == line


def test_an_output_that_is_not_ours_is_left_as_it_is(tmp_path):
    with open_output(out := tmp_path / "out.jsonl", ORIGIN):
        pass
    out.write_text(text := 'my notes\n{"source": "a", "result": 1}\n')
    assert_refused(out, ORIGIN, "line 1")
    assert_refused(out, ORIGIN.model_copy(update={"options": {"top_k": "1"}}), "top_k=1")
    (tmp_path / "out.jsonl.meta").unlink()
    assert_refused(out, ORIGIN, "which model wrote it")
    assert out.read_text() == text


def test_output_of_format_1_is_resumed(tmp_path):
    shutil.copytree(ROOT / "tests/saved/batch-format-1", tmp_path, dirs_exist_ok=True)
    with open_output(tmp_path / "out.jsonl", ORIGIN) as output:
        errors = {name: line.error for name, line in output.lines.items()}
    assert errors == {"/photos/a.jpg": None, "/photos/b.jpg": "UnsupportedImage"}
