import pytest
from hypothesis import given
from hypothesis import strategies as st

from servekit.bench.load.traffic_file import Demand, format_traffic, read_traffic
from servekit.common.errors import UserError


@pytest.fixture
def read(tmp_path):
    (tmp_path / "my photos").mkdir()

    def read(text, encoding="utf-8"):
        (path := tmp_path / "traffic.csv").write_bytes(text.encode(encoding))
        return read_traffic(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "model,rate,p99_ms,images\nnudity,40,250,my photos/\nreceipts,0.2,,\n",
        "model;rate;p99_ms;images\r\nnudity;40;250;my photos\r\nreceipts;0,2\r\n;;;\r\n",
        'Peaks, May\n\n Model ,RATE,P99 (ms),Images\nnudity, 40,250,"my photos"\nreceipts,"0,2"',
        "images\tmodel\towner\tp99_ms\trate\nmy photos\tnudity\tme\t250\t4e1\n\treceipts\t\t\t.2",
        "sep=;\nmodel;rate;p99_ms;images\n# ocr;5\nnudity;40;250;my photos\nreceipts;0.2;;\n",
        "model,rate,p99_ms,images\nnudity,40,250,my photos\nreceipts,0.2\nTotal,40.2,250\n",
        "model;rate;p99_ms;images\nnudity;40;250;my photos\nreceipts;0,2\n\nGrand total:;40\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, tmp_path, text, encoding):
    expected = [Demand("nudity", 40, 250, tmp_path / "my photos"), Demand("receipts", 0.2)]
    assert read(text, encoding) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nudity,40\n", "has no header"),
        ("model,rate\na,0\n", "no model a rate above 0"),
        ("model,rate\na,1\na,2\n", "line 3: a has an earlier row"),
        ("model,rate\na,0,2\n", "more cells than columns"),
        ("model;rate;p99_ms\na;1;8.000\n", "decimals or thousands"),
        ('model,rate\na,"1,500"\n', "decimals or thousands"),
        ("model,rate\na,-1\n", "rate can't be '-1'"),
        ("model,rate\na,nan\n", "rate can't be 'nan'"),
        ("model,rate,p99\na,1,5\n", "Did you mean"),
        ("model,rate,rate\na,1,5\n", "two columns named rate"),
        ("model,rate,p99_ms\na,1,0\n", "p99_ms can't be 0"),
        ("model,rate,images\na,1,gone\n", "there is no"),
        ("model,rate\n=SUM(A1),1\n", "not a model's name"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, text, words):
    with pytest.raises(UserError, match=words):
        read(text)


def test_a_model_may_be_named_total(read):
    assert read("model,rate\na,5\ntotal,2\n") == [Demand("a", 5), Demand("total", 2)]


@given(st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=5))
def test_a_written_file_reads_back(tmp_path_factory, rates):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(format_traffic(Demand(f"m{n}", rate) for n, rate in enumerate(rates)))
    assert [each.rate for each in read_traffic(path)] == pytest.approx(rates, rel=1e-5)
