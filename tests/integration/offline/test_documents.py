"""Long documents, and each input's own file, in `batch`, `predict` and `servekit.load`."""

import csv
import json
import signal

import pytest

import servekit
from loadtests.benchmarks.table_pages import table_page
from servekit.runtime.cores import available_cores
from tests import pdfs
from tests.pages import blank, document, note
from tests.support import ENVIRONMENT, Folder, encoded, wait_for

# Logs each page that it reads. A red of 250 ends the worker.
PAGED_HANDLER = """
import os
import threading
import time

from servekit.runtime import DocumentHandler


class Paged(DocumentHandler):
    has_independent_pages = True

    def read_page(self, page, options):
        red = page.getpixel((0, 0))[0]
        if red == 250:
            os._exit(1)
        time.sleep(0.1)
        with open(os.environ.get("PAGE_LOG", os.devnull), "a") as log:
            print(red, file=log)
        return {"red": red, "reader": f"{os.getpid()} {threading.get_ident()}"}
"""


@pytest.fixture(scope="module")
def paged(tmp_path_factory):
    project = Folder.create(tmp_path_factory.mktemp("paged"))
    project.write("handlers/paged.py", PAGED_HANDLER)
    project.define("paged", handler="paged", limits={"pages": 12})
    project.build("paged")
    return project.archive("paged")


def reds(numbers):
    return document([blank(8, 8, (red, 0, 0)) for red in numbers], "TIFF")


def lines_of(folder):
    return {e["source"]: e for e in map(json.loads, (folder.root / "out.jsonl").open())}


def test_a_long_document_is_spread_over_the_workers_and_resumed(folder, paged, monkeypatch):
    folder.write("in/long.tif", reds(range(80)))
    folder.write("in/fatal.tif", reds([100, 250, 101]))
    folder.write("in/long.pdf", document([blank(8, 8)] * 13, "PDF"))
    command, log = ["batch", paged, "--out", "out.jsonl", "--workers", 2], folder.root / "log"
    monkeypatch.setitem(ENVIRONMENT, "PAGE_LOG", str(log))
    with folder.start(*command, "in/long.tif") as batch:
        wait_for(lambda: any(each.stat().st_size for each in folder.root.glob("*.pages/*")))
        batch.send_signal(signal.SIGKILL)
    (saved,) = folder.root.glob("*.pages/*")
    first, _ = json.loads(saved.read_text().splitlines()[1])
    with saved.open("a") as file:
        file.write('\n[79,{"red"')

    done = folder.call(*command, "in", "--fail-on-error", expect=1)
    assert "2 results, 1 errors\nErrors: 1 ModelCrashed" in done.stdout
    lines = lines_of(folder)
    pages = lines["in/long.tif"]["result"]["pages"]
    assert [page["red"] for page in pages] == list(range(80))
    assert len({page["reader"] for page in pages[-20:]}) > 1
    assert log.read_text().split().count(str(first + 1)) == 1
    assert len(lines["in/long.pdf"]["result"]["pages"]) == 13
    assert lines["in/fatal.tif"]["error"]["message"].startswith("Page 2: ")
    assert not list(folder.root.glob("*.pages"))


def test_a_lone_request_is_read_on_the_idle_cores(folder, paged):
    with folder.serving(paged) as server:
        pages = server.client.predict("paged", reds(range(12)))["pages"]
    assert [page["red"] for page in pages] == list(range(12))
    assert (len({page["reader"] for page in pages}) > 1) == (available_cores() > 1)


def test_batch_writes_a_searchable_pdf_for_each_input(folder, checkout):
    folder.write("in/a/scan.pdf", document([note(["First page"]), note(["Second page"])], "PDF"))
    folder.write("in/b.png", encoded(note(["A drawing"])))
    folder.write("in/b.jpg", encoded(note(["A photo"]), "JPEG"))
    command = ["batch", checkout.archive("ocr"), "in", "--out", "out.jsonl", "--format", "pdf"]
    assert "among the inputs" in folder.call(*command, "--documents", "in", expect=1).stderr
    folder.call(*command, "--documents", "done", "--workers", 1)
    paths = {name: line["result"]["document"]["path"] for name, line in lines_of(folder).items()}
    texts = {path: pdfs.poppler((folder.root / path).read_bytes()) for path in paths.values()}
    assert {path: " ".join(text.split()) for path, text in texts.items()} == {
        "done/a/scan.pdf": "First page Second page",
        "done/b.png.pdf": "A drawing",
        "done/b.jpg.pdf": "A photo",
    }


def test_a_document_replaces_only_the_one_that_this_job_wrote_for_its_input(folder, checkout):
    def run(month):
        flags = "--out", "out.jsonl", "--format", "text", "--documents", "done", "--workers", 1
        folder.call("batch", checkout.archive("ocr"), month, *flags)
        return {path.name: path.read_text().strip() for path in (folder.root / "done").iterdir()}

    folder.write("done/scan.txt", "My notes")
    for month in ("January", "February"):
        folder.write(f"{month}/scan.png", encoded(note([month])))
        texts = run(month)
    assert texts == {"scan.txt": "My notes", "scan-2.txt": "January", "scan-3.txt": "February"}
    (folder.root / "done/scan-3.txt").unlink()
    assert run("February") == texts
    folder.write("January/scan.png", encoded(note(["March"])))
    assert run("January") == texts | {"scan-2.txt": "March"}
    paths = {name: line["result"]["document"]["path"] for name, line in lines_of(folder).items()}
    assert paths == {"January/scan.png": "done/scan-2.txt", "February/scan.png": "done/scan-3.txt"}


def test_load_logs_the_warnings_of_a_file(checkout, caplog):
    with servekit.load(checkout.archive("ocr")) as model:
        model.predict(note(["Ferry"]), format="text", text_layer="only")
    assert "NoTextLayer on page 1" in caplog.text


def test_load_returns_text_or_bytes(checkout):
    with servekit.load(checkout.archive("ocr")) as model:
        assert model.predict(note(["Ferry"]), format="text") == "Ferry\n"
        assert pdfs.pdfium_text(model.predict(note(["Ferry"]), format="pdf")).strip() == "Ferry"


def test_predict_writes_documents_tables_and_pictures(real, tmp_path):
    page = table_page(0)
    page.image.save(source := tmp_path / "table.png")
    flags = "--format", "pdf", "--out", tmp_path, "--csv", tmp_path, "--draw", tmp_path
    real.run("predict", "ocr", source, *flags)
    assert "Item" in pdfs.pdfium_text((tmp_path / "table.pdf").read_bytes())
    with (tmp_path / "table.page1.table1.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == page.rows
    assert (tmp_path / "table.boxes.png").exists()
    again = real.run("predict", "ocr", tmp_path / "table.pdf", *flags, expect=1)
    assert "would be replaced" in again.stderr
