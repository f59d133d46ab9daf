"""Archives and a server that the whole run shares."""

import shutil

import httpx
import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

from loadtests.redis_server import RedisServer
from servekit.common.locks import locked
from tests.stub import Stub
from tests.support import BIN, ROOT, Folder, code_blocks, encoded, free_port, program
from tests.web import Web

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

CACHE = ROOT / ".servekit/test-archives"

# Fails in a different way for each of some colours.
FRAGILE_HANDLER = """
import os
import sys
import time

from servekit.runtime import BadRequest, ImageHandler, center_crop


class Fragile(ImageHandler):
    def preprocess(self, image):
        colour = image.getpixel((0, 0))
        if colour == (1, 0, 0):
            raise KeyError("a secret")
        if colour == (2, 0, 0):
            sys.exit(3)
        if colour == (3, 0, 0):
            raise BadRequest("Too dark \\ud800.")
        if colour == (4, 0, 0):
            time.sleep(0.5)
        if colour == (250, 0, 0):
            os._exit(1)
        return center_crop(image, 4)

    def predict(self, batch):
        if (batch[:, 0, 0, 0] == 5).any():
            raise MemoryError
        return batch[:, 0, 0, 0]

    def postprocess(self, red, options):
        if red == 9:
            predictions = [{"label": "dark", "score": 0.75}]
            return {"predictions": predictions, "flags": ["dim"], "warnings": [{"type": "Faint"}]}
        return {6: object(), 7: float("nan"), 8: "x" * 11_000_000}.get(red, {"red": red})
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of `make test`'s two processes, only one should build and serve the real models. The other
    tests go a file at a time to whichever is free."""
    for item in items:
        group = "real" if "checkout" in item.fixturenames else str(item.path.relative_to(ROOT))
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
def folder(tmp_path):
    folder = Folder.create(tmp_path / "project")
    yield folder
    folder.stop()


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A copy of the repository's project files, after `make archive OCR_WEIGHTS=test`. It starts
    with the last run's archives, which the build keeps if their fingerprints still match."""
    root = tmp_path_factory.mktemp("checkout")
    for name in ("Makefile", "config.properties", "pyproject.toml", "constraints.txt"):
        shutil.copy2(ROOT / name, root)
    for name in ("handlers", "loadtests", "models", "scripts"):
        shutil.copytree(ROOT / name, root / name)
    (root / ".venv").symlink_to(BIN.parent)
    checkout = Folder(root)
    # The environment is the one that runs these tests, so make must not install into it.
    checkout.make = "make --old-file .venv/.installed --old-file .venv/.dev-installed"
    with locked(CACHE.with_suffix(".lock")):
        CACHE.mkdir(exist_ok=True)
        shutil.copytree(CACHE, checkout.project.store)
        checkout.shell(f"{checkout.make} archive OCR_WEIGHTS=test")
        for archive in checkout.project.archive_paths():
            shutil.copy(archive, CACHE)
    yield checkout
    checkout.stop()


@pytest.fixture(scope="session")
def ocr(checkout):
    with checkout.load("ocr") as model:
        yield model


@pytest.fixture
def read(ocr):
    """The OCR archive's reply for an image or a file's bytes."""

    def read(page, **options):
        (reply,) = ocr.answer([page if isinstance(page, bytes) else encoded(page)], **options)
        assert isinstance(reply, dict), reply
        return reply

    return read


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A project of small models, built."""
    zoo = Folder.create(tmp_path_factory.mktemp("zoo"))
    # A long delay, so that requests sent together are sure to share a batch.
    batching = {"workers": 1, "batchSize": 8, "maxBatchDelay": 1000}
    zoo.define_colours("colours", workers=1, limits={"megapixels": 4, "images": 5})
    config = zoo.project.config.read_text()
    zoo.write("config.properties", f"{config}max_response_size=10000000\n")
    zoo.write("handlers/fragile.py", FRAGILE_HANDLER)
    zoo.define("fragile", handler="fragile", responseTimeout=4, **batching)
    zoo.write("handlers/moderator.py", code_blocks("docs/handlers.md", "python")[0])
    zoo.write("models/moderator.yaml", code_blocks("docs/handlers.md", "yaml")[0])
    zoo.write("flagged.txt", code_blocks("docs/handlers.md", "text")[0])
    for name in ("colours", "fragile", "moderator"):
        zoo.build(name)
    return zoo


@pytest.fixture
def built(folder, zoo):
    folder.project.store.mkdir()
    shutil.copy(zoo.archive("colours"), folder.project.store)
    return folder


@pytest.fixture(scope="session")
def server(zoo):
    """The zoo's server."""
    with zoo.serving() as server:
        yield server


@pytest.fixture(scope="session")
def real(tmp_path_factory, zoo, checkout):
    """A project that is serving resnet18 and ocr, beside the zoo's models."""
    real = Folder.create(tmp_path_factory.mktemp("real"))
    with real.serving(*zoo.project.archive_paths(), *checkout.project.archive_paths()):
        yield real


@pytest.fixture
def http(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def real_http(real):
    with client_of(real.server) as client:
        yield client


def client_of(server):
    url, limits = server.state.inference_url, httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, trust_env=False, timeout=120, limits=limits)


@pytest.fixture
def broker(tmp_path):
    with RedisServer(tmp_path / "redis", free_port(), program("redis-server")) as broker:
        yield broker


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if path is None:
        pytest.skip("needs Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def web():
    with Web() as server:
        yield server
        server.shutdown()


@pytest.fixture
def stub():
    """Starts stub servers, and ends them after the test."""
    started = []

    def start(*behave):
        started.append(Stub(*behave))
        return started[-1]

    yield start
    for each in started:
        each.die()
