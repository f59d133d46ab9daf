"""Reading a model's YAML and its labels."""

import pytest

from servekit.common.errors import UserError
from servekit.packaging.inputs import gather
from servekit.packaging.spec.model_file import read_model_file
from servekit.packaging.weights.labels import read_labels

GOOD = "handler: classifier\nnetworks:\n  model:\n    weights: random\n"


def read(folder, content):
    return read_model_file(folder.project, folder.write("models/m.yaml", content))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GOOD + "batchsize: 8", "line 5: batchsize: unknown key. Did you mean 'batchSize'?"),
        (GOOD + "batchSize: 2.5", "line 5: batchSize: can't be 2.5"),
        (GOOD + "maxBatchDelay: 0", "reads 0 as 100 ms; use 1 or more"),
        (GOOD + "workers: many", "use auto, or a whole number"),
        (GOOD + "minWorkers: 2", "Use 'workers'"),
        (GOOD + "precision: int8", "belongs to a network"),
        (GOOD + "    precision: int4", "networks.model.precision: can't be 'int4'"),
        (GOOD + "    preprocess: {sise: 3}", "Did you mean 'size'?"),
        (GOOD + "    preprocess: {resize: [1]}", "[height, width]"),
        (GOOD + "    activation: tanh", "'softmax', 'sigmoid' or 'none'"),
        (GOOD + "    head: [linear, swish]", "head.1: can't be 'swish'"),
        (GOOD + "limits: {megapixel: 3}", "Did you mean 'megapixels'?"),
        (GOOD + "handler: other", "already set on line 1"),
        (GOOD + "\tworkers: 1", "line 5: not valid YAML"),
        ("workers: 1", "handler: this key is required"),
        ("", "expected lines of `key: value`"),
        (GOOD.replace("classifier", "clasifier"), "Did you mean 'classifier'?"),
        (GOOD.replace("random", "gone.onnx"), "weights: there is no gone.onnx"),
        (GOOD.replace("random", "hub:a/b"), "unknown source 'hub'"),
        (GOOD.replace("random", "hf:a/b") + "    precision: int8", "calibration: FOLDER"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(folder, text, words):
    with pytest.raises(UserError) as caught:
        gather(read(folder, text), print)
    assert "m.yaml" in str(caught.value)
    assert words in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(folder, encoding):
    clean = read(folder, GOOD + "    precision: int8\n").spec
    saved = f"\n{GOOD}    precision: INT8 \n\nworkers: Auto\noptions:\n".replace("\n", "\r\n")
    assert read(folder, saved.encode(encoding)).spec == clean


def test_values_read_as_yaml_1_1_but_single_letters_stay_text(folder):
    spec = read(folder, GOOD + "options: {a: yes, b: off, y: n, c: 1e-3, d: 1.0e-3}").spec
    assert spec.options == {"a": True, "b": False, "y": "n", "c": "1e-3", "d": 0.001}


def test_auto_leaves_the_worker_count_to_the_server(folder):
    assert "minWorkers" not in read(folder, GOOD).spec.torchserve_settings()
    assert read(folder, GOOD + "workers: 3").spec.torchserve_settings()["minWorkers"] == 3


def test_the_shipped_models_are_valid(folder):
    models = {p.stem: read_model_file(folder.project, p).spec for p in folder.project.model_files()}
    assert models.keys() >= {"resnet18", "resnet50", "resnet152"}
    assert models["resnet50"].networks["model"].precision == "int8"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\ufeffcat \r\n\r\nsea lion\r\n"),
        ("labels.json", '["cat", "sea lion"]'),
        ("index_to_name.JSON", '{"1": ["n02", "sea lion"], "0": ["n01", "cat"]}'),
        ("labels.json", '[["sea lion", 1], ["cat", 0]]'),
        ("labels.json", '[["1", "sea lion"], [0, "cat"]]'),
        ("labels.json", '[["n01", "cat"], ["n02", "sea lion"]]'),
        ("labels.json", '[{"id": 1, "name": "sea lion"}, {"id": 0, "name": "cat"}]'),
        ("labels.json", '{"sea lion": 1, "cat": 0}'),
    ],
)
def test_labels(folder, name, content):
    assert read_labels(folder.write(name, content)) == ["cat", "sea lion"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('["cat", null]', "label 1 is null"),
        ('["cat", " ", "dog"]', "label 1 is"),
        ('{"0": "cat", "1": {"name": "dog"}}', "label 1 is"),
        ('[{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]', "no label has the index 0"),
        ('[["cat", 0], ["dog", 0]]', "two labels have the index 0"),
        ('[["cat", 0.9]]', "not one label and its index"),
        ('[{"id": 0}]', "needs one `name` or `label`"),
        ('{"labels": ["cat"]}', "no number"),
        ('"cat"', "neither a list"),
    ],
)
def test_labels_that_would_be_misread_are_refused(folder, content, problem):
    with pytest.raises(UserError, match=problem):
        read_labels(folder.write("labels.json", content))
