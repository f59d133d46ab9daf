"""Requests and replies that are large beside the memory budget. A drill has many at once."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import pytest
from PIL import Image

from servekit.common.memory import session_mib
from tests.front import Visitor, puppet
from tests.in_process import QuickFolder
from tests.pages import blank, document
from tests.support import encoded, plain, wait_for

BUDGET_MIB = 700

# Takes the memory that it has declared, and keeps it while the file `hold` exists.
GREEDY = """
import os, time
from servekit.runtime import BaseOptions, ImageHandler

class Greedy(ImageHandler):
    class Options(BaseOptions):
        reply_mib: int = 0

    def working_bytes(self, width, height):
        return width << 20 if width > 100 and height == 1 else 0

    def preprocess(self, image):
        if taken := b"x" * self.working_bytes(*image.size):
            print(len(taken), file=open("ROOT/ran", "a"), flush=True)
            while os.path.exists("ROOT/hold"):
                time.sleep(0.02)
        return [image.width]

    def predict(self, batch):
        return batch

    def postprocess(self, row, options):
        return "x" * (options.reply_mib << 20) or row[0]
"""
PAGES = """
from servekit.runtime import DocumentHandler

class Pages(DocumentHandler):
    has_independent_pages = True

    def read_page(self, page, options):
        return page.size
"""


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("budget"))
    folder.write("handlers/greedy.py", GREEDY.replace("ROOT", str(folder.root)))
    folder.write("handlers/pages.py", PAGES)
    for name, handler in {"one": "greedy", "two": "greedy", "pages": "pages"}.items():
        folder.define(name, handler=handler, workers=1, batchSize=4)
        folder.build(name)
    puppet(folder, "heavy", mib=200)
    with folder.serving("--memory", f"{BUDGET_MIB}M"):
        yield Visitor(folder)


@contextmanager
def within_budget(visitor):
    done, readings = Event(), []

    def watch():
        while not done.wait(0.05):
            readings.append(session_mib(visitor.server.state.pid))

    with ThreadPoolExecutor(20) as pool:
        pool.submit(watch)
        try:
            yield pool
        finally:
            done.set()
    assert 0 < max(readings) <= BUDGET_MIB


def post(visitor, model, data, **options):
    return visitor.http.post(f"/predictions/{model}", content=data, params=options)


def test_large_requests_take_turns_and_small_ones_pass_them(tight):
    hold, large = tight.folder.write("hold", ""), plain("red", (330, 1))
    tight.ask("heavy")
    with within_budget(tight) as pool:
        try:
            first = pool.submit(post, tight, "one", large)
            wait_for((tight.folder.root / "ran").exists)
            assert not tight.status("heavy").workers  # it slept to make room
            second = pool.submit(post, tight, "two", large)
            assert [post(tight, "two", plain("red")).json() for _ in range(20)] == [40] * 20
            assert not second.done()
        finally:
            hold.unlink()
        assert [first.result().json(), second.result().json()] == [330, 330]
    assert len((tight.folder.root / "ran").read_text().split()) == 2


def test_a_request_that_can_never_fit_is_told_why(tight):
    huge = encoded(Image.new("1", (10_000, 12_000)))
    error = post(tight, "one", huge).json()
    assert (error["code"], error["type"]) == (413, "TooLarge")
    assert f"of its {BUDGET_MIB} MiB. Send a smaller file, or raise --memory" in error["message"]
    files = [("data", plain("red")), ("data", huge)]
    assert tight.http.post("/predictions/one", files=files).status_code == 413
    cheat = {"Servekit-Allowance": str(2**40)}
    assert tight.http.post("/predictions/one", content=huge, headers=cheat).status_code == 413


def test_pdfs_count_their_renderers_and_their_borrowed_cores(tight):
    pdf = document([blank(600, 800)] * 12, "PDF")
    with within_budget(tight) as pool:
        replies = list(pool.map(lambda _: post(tight, "pages", pdf).json(), range(4)))
    assert [len(each["pages"]) for each in replies] == [12] * 4


def test_clients_that_do_not_read_are_dropped_and_harm_nobody(tight):
    body = plain("red")
    head = f"PUT /predictions/one?reply_mib=30 HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    with within_budget(tight), ExitStack() as stack:
        idlers = [stack.enter_context(tight.connection()).socket for _ in range(11)]
        for idler in idlers:
            idler.sendall(head.encode() + body)
        for idler in idlers:
            assert idler.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL) == b"HTTP/1.1 200"
        assert len(post(tight, "two", body, reply_mib=30).json()) == 30 << 20
        assert tight.ask("heavy").is_success
        assert len(idlers[0].makefile("rb").read()) < 30 << 20
