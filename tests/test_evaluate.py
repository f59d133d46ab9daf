import numpy as np
import pytest

from servekit.errors import UserError
from servekit.offline.accuracy import paired_difference
from servekit.offline.dataset import read_dataset
from servekit.offline.evaluate import evaluate_model
from tests.support import COLOURS, plain, shared_data


def test_class_subfolders_are_scored_and_a_bad_file_counts_as_wrong(zoo, folder):
    files = {"Red/a.PNG": "red", "Red/b.png": "blue", "blue/deep/c.png": "blue"}
    for name, colour in files.items():
        folder.write(f"set/{name}", plain(colour))
    folder.write("set/blue/broken.png", b"no image")
    folder.write("set/blue/._c.png", b"left by macOS")
    done = folder.run("evaluate", zoo.archive("colours"), "set")
    assert "4 images" in done.stdout
    assert "top-1: 50.0% (95% interval 15.0% to 85.0%)" in done.stdout
    assert "broken.png counts as wrong" in done.stderr


@pytest.mark.parametrize(
    "table",
    [
        "a.png\tblue\nb.png\tred",
        "\ufeffFile\tLabel\r\n\r\na.png\t BLUE \r\nb.png\tRed\r\n",
        'My photos\nname\tclass_index\tfile\nx\t2.0\t"a.png"\ny\t0\tb.png\n',
    ],
)
def test_tables_as_people_save_them(folder, table):
    for name, content in {"a.png": b"", "b.png": b"", "labels.tsv": table}.items():
        folder.write(f"set/{name}", content)
    examples = read_dataset(folder.root / "set", COLOURS)
    assert [(path.name, set(ids)) for path, ids in examples] == [("a.png", {2}), ("b.png", {0})]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("a.png\tgren", "line 1: the model has no class 'gren'.*Did you mean 'green'"),
        ("\na.png red", "line 2: expected a file and its class"),
        ("gone.png\tred", "no file 'gone.png'"),
        ("a.png\tred\na.png\tblue", "another class further up"),
    ],
)
def test_a_bad_table_names_the_line(folder, table, words):
    folder.write("set/a.png", b"")
    folder.write("set/labels.tsv", table)
    with pytest.raises(UserError, match=words):
        read_dataset(folder.root / "set", COLOURS)


def test_the_paired_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    covered = []
    for outcomes in rng.choice(4, (1000, 400), p=[0.75, 0.03, 0.02, 0.20]):  # both, A, B, neither
        _, low, high = paired_difference(np.isin(outcomes, (0, 1)), np.isin(outcomes, (0, 2)))
        covered.append(low <= 0.01 <= high)
    assert 0.93 <= np.mean(covered) <= 0.98


def test_resnet18_keeps_its_accuracy_on_real_photos(checkout):
    photos = shared_data("imagenet")
    with checkout.load("resnet18") as model:
        result = evaluate_model(model, photos)
    assert not result.failures
    assert result.scores["top-1"].value > 0.77  # fp32 scores 0.79, with a point of noise
