"""The names of output files, and tables as CSV."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servekit.offline.documents import output_stems
from servekit.tasks.ocr.tables import tables_as_csv

PARTS = st.sampled_from(["a", "A", "a.png", "a.jpg", "a.png.pdf", "..", ".", "", "é" * 150])


@given(st.lists(st.lists(PARTS, min_size=1, max_size=3).map("/".join), max_size=8))
def test_each_input_gets_its_own_name_inside_the_folder(paths):
    stems = output_stems({str(number): path for number, path in enumerate(paths)}).values()
    assert len({stem.lower() for stem in stems}) == len(paths)
    assert not any({"", ".", ".."} & set(stem.split("/")) for stem in stems)


@pytest.mark.parametrize(
    ("cell", "saved"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2+3", "'-2+3"),
        ("a;=1", "a;'=1"),
        ("-1,250.00", "-1,250.00"),
        ('say "hi", 渡船', 'say "hi", 渡船'),
    ],
)
def test_no_cell_becomes_a_formula(cell, saved):
    ((name, data),) = tables_as_csv({"pages": [{"tables": [{"rows": [[cell, ""]]}]}]}, [3])
    assert name == ".page3.table1.csv"
    assert list(csv.reader(io.StringIO(data.decode("utf-8-sig")))) == [[saved, ""]]
