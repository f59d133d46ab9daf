"""OCR over HTTP: PDFs and TIFFs, options, limits, time, and the commands around it."""

import base64
import json
import zlib

import pytest
from PIL import Image

from servekit.common.input_files import image_files
from servekit.runtime.clock import Clock
from servekit.runtime.errors import OutOfTime
from servekit.runtime.media.documents import Document
from servekit.runtime.record import Limits
from servekit.runtime.request import Request
from tests.clips import animation
from tests.pages import blank, document, note, sentences
from tests.support import encoded, shared_data

LINES = sentences(3)
PAGES = [note([line]) for line in LINES]
ROUTE = "/predictions/ocr"


def pdf_of(content, size=(300, 100), trailer=b""):
    """One page, written by hand. Readers rebuild the table of offsets that it lacks."""
    stream = zlib.compress(content)
    return (
        b"%%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Contents 4 0 R/Resources"
        b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        b"4 0 obj<</Length %d/Filter/FlateDecode>>stream\n%b\nendstream endobj\n"
        b"trailer<</Root 1 0 R%b>>" % (*size, len(stream), stream, trailer)
    )


LOCKED = b"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<%b>/U<%b>>>" % ((b"ab" * 32,) * 2)


@pytest.mark.parametrize("file_format", ["PDF", "TIFF"])
def test_every_page_is_read_unless_some_are_chosen(real_http, file_format):
    data = document(PAGES, file_format)
    reply = real_http.put(ROUTE, content=data).json()
    assert reply["text"] == "\n\n".join(LINES)
    assert [set(page) for page in reply["pages"]] == [{"number", "width", "height", "lines"}] * 3

    by_header = real_http.put(ROUTE, content=data, headers={"X-Pages": "2-"})
    assert by_header.json()["text"].split("\n\n") == LINES[1:]
    in_json = real_http.post(
        ROUTE, json={"image": base64.b64encode(data).decode(), "pages": [3, 1]}
    )
    assert in_json.json()["text"].split("\n\n") == LINES[::2]


def test_a_pdfs_own_text_is_rendered_at_300_dpi(real_http):
    data = pdf_of(b"BT /F 5 Tf 20 50 Td (Terms and conditions apply) Tj ET", size=(612, 792))
    reply = real_http.put(ROUTE, content=data, headers={"Content-Type": "application/json"}).json()
    assert reply["text"] == "Terms and conditions apply"
    assert (reply["pages"][0]["width"], reply["pages"][0]["height"]) == (2550, 3300)


def test_a_huge_pdf_page_is_rendered_smaller(real_http):
    (page,) = real_http.put(ROUTE, content=pdf_of(b"", size=(14400, 14400))).json()["pages"]
    assert page["width"] == page["height"] == 5000


def test_a_fax_with_tall_pixels_is_read_as_it_is_shown(real_http):
    page = note(LINES, 32)
    fax = encoded(page.resize((page.width, page.height // 2)), "TIFF", dpi=(200, 100))
    reply = real_http.put(ROUTE, content=fax).json()
    assert reply["text"].splitlines() == LINES
    assert reply["pages"][0]["height"] == page.height


def test_every_real_format_gives_its_pages():
    for path in image_files(shared_data("formats")):
        opened = Document(path.read_bytes(), Limits(), Clock())
        assert {opened.page(index).mode for index in opened.select(None)} == {"RGB"}, path


def test_an_animations_frames_are_pages_and_a_line_that_stays_is_given_once(real_http):
    frames = [note([LINES[0], line]).resize((600, 130)) for line in LINES[1:]]
    reply = real_http.put(ROUTE, content=(data := animation(frames, duration=40))).json()
    assert [line for line in reply["text"].splitlines() if line] == LINES
    assert [(len(page["lines"]), page["seconds"]) for page in reply["pages"]] == [(2, 0), (2, 0.04)]
    searchable = real_http.put(ROUTE, content=data, params={"format": "pdf"}).content
    again = real_http.put(ROUTE, content=searchable, params={"text_layer": "only"}).json()
    assert [page["lines"][1]["text"] for page in again["pages"]] == LINES[1:]


def test_regions_in_a_form(real_http):
    regions = json.dumps([[10, 18, 570, 58]])
    reply = real_http.post(ROUTE, files={"data": encoded(PAGES[0])}, data={"regions": regions})
    assert reply.json()["text"] == LINES[0]
    assert "recogniser" in reply.headers["Server-Timing"]
    assert "detector" not in reply.headers["Server-Timing"]


@pytest.mark.parametrize(
    ("data", "options", "status", "words"),
    [
        (document([blank(8, 8)] * 51, "TIFF"), {}, 413, "51 pages, and the limit is 50"),
        (document([blank(8, 8)] * 51, "PDF"), {}, 413, "51 pages, and the limit is 50"),
        (document([blank(8, 8), blank(12000, 11000, 1, "1")], "TIFF"), {}, 413, "megapixels"),
        (document(PAGES, "PDF")[:400], {}, 400, "PDF can't be rendered"),
        (document(PAGES, "TIFF")[:-200], {}, 400, "truncated"),
        (pdf_of(b"", trailer=LOCKED), {}, 400, "password"),
        (b"plain text", {}, 415, "Send PDF, JPEG"),
        (document(PAGES, "TIFF"), {"pages": "4"}, 400, "the file has 3"),
        (encoded(PAGES[0]), {"pages": "0"}, 400, "page numbers from 1"),
        (encoded(PAGES[0]), {"pages": "3-1"}, 400, "page numbers from 1"),
        (encoded(PAGES[0]), {"min_score": "2"}, 400, "min_score"),
        (encoded(PAGES[0]), {"regions": "[[1, 2, 3]]"}, 400, "JSON list of boxes"),
        (encoded(PAGES[0]), {"regions": "[[0, 0, NaN, 9]]"}, 400, "JSON list of boxes"),
        (encoded(PAGES[0]), {"regions": "[[50, 50, 10, 10]]"}, 400, "region 1 is empty"),
        (encoded(PAGES[0]), {"regions": "[[900, 0, 990, 20]]"}, 400, "outside the page"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_bad_documents_and_options_are_named(real_http, data, options, status, words):
    response = real_http.put("/models/ocr/invoke", content=data, params=options)
    assert response.status_code == status
    assert words in response.json()["message"]


def test_a_long_document_can_be_read_in_parts(real_http):
    data = document([blank(8, 8)] * 59 + PAGES[:1], "TIFF")
    reply = real_http.put(ROUTE, content=data, headers={"X-Pages": "11-60"}).json()
    assert (len(reply["pages"]), reply["text"]) == (50, LINES[0])


def test_the_request_that_runs_out_of_time_fails_alone(ocr):
    heavy = Request([document([note(sentences(15))] * 50, "TIFF")])
    light = Request([document(PAGES, "TIFF")])
    slow, quick = ocr.pipeline.run([heavy, light], Clock(8))
    assert isinstance(slow.error, OutOfTime)
    assert json.loads(quick.body)["text"].split("\n\n") == LINES


def test_time_runs_out_within_a_page_too(ocr):
    (reply,) = ocr.pipeline.run([Request([encoded(note(sentences(150)))])], Clock(0.5))
    assert isinstance(reply.error, OutOfTime)


def test_a_pdf_that_takes_minutes_to_render_is_cut_short(ocr):
    endless = pdf_of(b"0 0 m 600 790 l 0 790 l 600 0 l f\n" * 100_000, size=(612, 792))
    requests = [Request([endless]), Request([encoded(blank(4000, 3000))])]
    slow, other = ocr.pipeline.run(requests, Clock(8))
    assert isinstance(slow.error, OutOfTime)
    assert other.error is None


def test_predict_prints_the_text_and_draws_each_page(real):
    real.write("in/scan.pdf", document(PAGES[:2], "PDF"))
    for name in ("in/note.png", "other/note.png"):
        real.write(name, encoded(PAGES[2]))
    output = real.run(
        "predict", "ocr", "in/scan.pdf", "in/note.png", "other/note.png", "--draw", "drawn"
    )
    assert all(f"  {line}\n" in output.stdout for line in LINES)
    assert "TEST WEIGHTS" in output.stderr
    stems = {path.name.removesuffix(".boxes.png") for path in (real.root / "drawn").iterdir()}
    assert stems == {"scan.page1", "scan.page2", "note", "note-2"}
    with Image.open(real.root / "drawn/note.boxes.png") as picture:
        text_side = picture.crop((PAGES[2].width + 1, 0, *picture.size)).convert("L")
    assert text_side.getextrema()[0] < 30


def test_only_ocr_can_be_drawn(zoo, server):
    done = zoo.run("predict", "colours", "samples/cat.jpg", "--draw", "none", expect=1)
    assert "needs a reply with boxes" in done.stderr


def test_evaluate_prints_word_f1(checkout, folder):
    folder.write("scans/a.png", encoded(note(["one two three"])))
    folder.write("scans/A.TXT", "\ufeffTHREE\r\n\r\ntwo, one four".encode("utf-8"))
    folder.write("scans/broken.png", b"\x89PNG")
    folder.write("scans/broken.txt", "five")
    folder.write("scans/unlabelled.png", encoded(PAGES[0]))
    done = folder.run("evaluate", checkout.archive("ocr"), "scans")
    assert "word F1: 0.750" in done.stdout  # 3 right, of 3 read and 5 true
    assert "broken.png counts as wrong" in done.stderr
    assert "unlabelled.png is left out" in done.stderr
