"""Reading labelled folders."""

import pytest

from servekit.common.errors import UserError
from servekit.tasks.datasets.labelled_images import read_dataset
from tests.support import COLOURS, Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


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
        ('a.png\t"red\na.png\tred', "line 1: the model has no class '\"red'"),
        ("gone.png\tred", "no file 'gone.png'"),
        ("a.png\tred\na.png\tblue", "another class further up.*`activation: sigmoid`"),
        ("a.png\tred, blue", "has several tags.*`activation: sigmoid`"),
    ],
)
def test_a_bad_table_names_the_line(folder, table, words):
    folder.write("set/a.png", b"")
    folder.write("set/labels.tsv", table)
    with pytest.raises(UserError, match=words):
        read_dataset(folder.root / "set", COLOURS)


def rows_and_warnings(folder, table, names, labels=COLOURS):
    for name in names:
        folder.write(f"set/{name}", b"")
    folder.write("set/labels.tsv", table)
    warnings = []
    examples = read_dataset(folder.root / "set", labels, warnings.append)
    return [(path.name, *ids) for path, ids in examples], warnings


@pytest.mark.parametrize(
    ("table", "first"),
    [
        ('a.png\tred\t"big one\nb.png\tgreen\nc.png\tblue\n', "a.png"),
        ('a.png\tred\t"big one\nb.png\tgreen\nc.png\tblue\t12"\n', "a.png"),
        ('a.png\tred\t"\nb.png\tgreen\t"\nc.png\tblue\t"\n', "a.png"),
        ('a.png\tred\t"two\nlines"\nb.png\tgreen\nc.png\tblue', "a.png"),
        ('"a.png\t"red"\nb.png\tgreen\nc.png\tblue', '"a.png'),
        ('"best" one.png\tred\nb.png\tgreen\nc.png\tblue', '"best" one.png'),
        ('"""best"" one.png"\tred\nb.png\tgreen\nc.png\tblue', '"best" one.png'),
        ("cafe\u0301.png\tred\nb.png\tgreen\nc.png\tblue", "caf\u00e9.png"),
        ("# my photos\n#4.jpg\tred\nb.png\tgreen\nc.png\tblue", "#4.jpg"),
        ("#\tlabel\tfile\n1\tred\t#4.jpg\n2\tgreen\tb.png\n3\tblue\tc.png", "#4.jpg"),
    ],
)
def test_quotes_and_hashes_cost_no_row(folder, table, first):
    rows, warnings = rows_and_warnings(folder, table, [first, "b.png", "c.png"])
    assert (rows, warnings) == ([(first, 0), ("b.png", 1), ("c.png", 2)], [])


def test_a_class_may_start_with_a_hash(folder):
    found = rows_and_warnings(folder, "label\tfile\n#cat\ta.png", ["a.png"], ["#dog", "#cat"])
    assert found == ([("a.png", 1)], [])


def test_each_row_and_image_that_is_left_out_is_named(folder):
    table = "a.png\tred\nfile\tlabel\n#b.png\tred\nc.png\tblue\nc.png\tblue"
    rows, (above, comment, twice, images) = rows_and_warnings(
        folder, table, ["a.png", "b.png", "c.png"]
    )
    assert rows == [("c.png", 2)]
    assert "line 1, with 'a.png', is left out as it lies above the header" in above
    assert "line 3, with '#b.png', is left out as a comment" in comment
    assert "line 5 repeats 'c.png'" in twice
    assert images.endswith(f"{folder.root}/set/a.png, {folder.root}/set/b.png")


@pytest.mark.parametrize(
    "table",
    [
        "file\ttags\na.png\tRed, blue\nb.png\t\n",
        "a.png\tred;blue\nb.png\n",
        "a.png\tred blue\nb.png\t\n",
        "a.png\tred\tblue\nb.png\t\t\n",
        "file\tlabel\na.png\tred\nb.png\t\na.png\tblue\n",
    ],
)
def test_an_image_may_have_several_tags_or_none(folder, table):
    for name, content in {"a.png": b"", "b.png": b"", "labels.tsv": table}.items():
        folder.write(f"set/{name}", content)
    examples = read_dataset(folder.root / "set", COLOURS, has_tags=True)
    assert [set(each.classes) for each in examples] == [{0, 2}, set()]
