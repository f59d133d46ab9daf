"""Choosing a task, and what each does with a result."""

from types import SimpleNamespace

import pytest

from servekit.tasks.page_warnings import PageWarning
from servekit.tasks.registry import task_named, task_of

RANKING = {"predictions": [{"label": "cat", "score": 0.75}, {"label": "dog", "score": 0.25}]}
READING = {"text": "one two", "pages": [{"lines": []}]}


@pytest.mark.parametrize(
    ("declared", "result", "name"),
    [
        (None, RANKING, "classifier"),
        (None, {"cat": 0.75}, "classifier"),
        (None, {"age": 41.5}, "json"),
        (None, READING, "ocr"),
        (None, {"flags": []}, "json"),
        (None, "hello", "json"),
        (None, None, "json"),
        (None, {}, "json"),
        ("classifier", {}, "classifier"),
        ("from a later release", RANKING, "json"),
    ],
)
def test_a_declared_task_outranks_the_results_shape(declared, result, name):
    assert task_of(SimpleNamespace(task=declared, options={}), result).name == name


def test_scores_are_percentages_only_where_they_are_probabilities():
    classifier = task_named("classifier")
    assert classifier.describe(RANKING) == [" 75.0%  cat", " 25.0%  dog"]
    raw = {"predictions": [{"label": "age", "score": 41.5}]}
    assert classifier.is_valid(raw)
    assert classifier.describe(raw) == ["    41.5  age"]


@pytest.mark.parametrize(
    ("name", "a", "b", "agreement"),
    [
        ("classifier", RANKING, {"cat": 0.72, "dog": 0.28}, 1),
        ("classifier", RANKING, {"cat": 0.5, "fox": 0.4}, 0),
        ("classifier", RANKING, {"dog": 0.5, "cat": 0.4}, 0),
        ("classifier", RANKING, {"predictions": []}, 0),
        ("ocr", READING, {"text": "One three"}, 0.5),
        ("json", [1], [2], 0),
    ],
)
def test_results_are_compared_in_their_tasks_terms(name, a, b, agreement):
    assert task_named(name).agreement(a, b) == agreement


@pytest.mark.parametrize(
    ("pages", "numbers"),
    [(None, [1, 2, 3]), ("7,2-3", [2, 3, 7]), ("5-,1,6", [1, 5, 6]), ([4, 9, 2], [2, 4, 9])],
)
def test_a_warning_has_its_pages_number_in_the_file(pages, numbers):
    lines = [PageWarning(n, "T", "m").describe("f", {"pages": pages}) for n in range(3)]
    assert lines == [f"f, page {number}: T: m" for number in numbers]


def test_predict_says_when_no_label_is_left():
    empty = {"predictions": []}
    assert task_of(None, empty).describe(empty) == ["(no predictions)"]


def test_a_ranking_that_another_top_k_cuts_short_still_agrees():
    live, new = (SimpleNamespace(task="classifier", options={"top_k": k}) for k in (2, 1))
    short = {"predictions": RANKING["predictions"][:1]}
    assert task_of(live).compared_with(new).agreement(RANKING, short) == 1
    # With the same top_k, dog's score must have fallen.
    assert task_of(live).compared_with(live).agreement(RANKING, short) == 0


def test_a_detector_that_loses_a_sixth_label_is_not_taken_for_a_ranking_of_five():
    objects = [{"label": name, "score": 0.9, "box": [0, 0, 9, 9]} for name in "abcdef"]
    task = task_of(SimpleNamespace(task="detector", options={"min_score": 0.3}))
    shifts = task.shifts({"detections": objects}, {"detections": objects[:5]})
    assert {each.label: each.new for each in shifts}["f"] == pytest.approx(0.3)
