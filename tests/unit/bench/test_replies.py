"""Which replies count as valid results."""

from types import SimpleNamespace

import pytest

from servekit.bench.load.replies import find_problem, kind_of


@pytest.mark.parametrize(
    ("kind", "body", "files", "valid"),
    [
        ("classifier", '{"predictions": [{"label": "a", "score": 0.5}]}', 1, True),
        ("classifier", '{"tabby": 0.5, "lynx": 0.1}', 1, True),
        ("classifier", '{"predictions": []}', 1, True),
        ("classifier", "{}", 1, True),
        ("classifier", '{"results": [{}, {"predictions": []}]}', 2, True),
        ("classifier", '{"predictions": {}}', 1, False),
        ("classifier", '{"predictions": [{"label": "a", "score": NaN}]}', 1, False),
        ("classifier", '{"ok": true}', 1, False),
        ("classifier", "[]", 1, False),
        ("ocr", '{"text": "", "pages": [{"lines": []}]}', 1, True),
        ("ocr", '{"text": ""}', 1, False),
        ("json", "<html>", 1, False),
        ("json", '{"code": 503, "type": "x", "message": "y"}', 1, False),
        ("json", '{"results": [{}, {}]}', 2, True),
        ("json", '{"results": [{}]}', 2, False),
        ("json", '{"results": [{}, {"code": 415, "type": "x", "message": "y"}]}', 2, False),
        ("any", "<html>", 1, True),
    ],
)
def test_what_counts_as_a_valid_reply(kind, body, files, valid):
    assert (find_problem(kind, 200, body.encode(), files) is None) == valid


def test_an_empty_object_does_not_make_a_model_a_classifier():
    assert [kind_of(b"{ }"), kind_of(b'{"predictions": []}')] == ["json", "classifier"]


@pytest.mark.parametrize(
    ("declared", "kind"), [("ocr", "ocr"), (None, "classifier"), ("from a newer release", "json")]
)
def test_the_task_that_an_archive_declares_overrides_the_look_of_its_reply(declared, kind):
    assert kind_of(b'{"predictions": []}', SimpleNamespace(task=declared, options={})) == kind
