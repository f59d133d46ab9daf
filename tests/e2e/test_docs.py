"""The manual's links, and its commands, run as written apart from the port."""

import json
import re

import pytest

from servekit.packaging.spec.schema import (
    GpuSpec,
    LimitsSpec,
    ModelSpec,
    NetworkSpec,
    PreprocessSpec,
)
from tests.support import ROOT, code_blocks, free_port, plain

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def replies_in(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def on_port(commands, port):
    return re.sub(r"^curl (.*)", r"curl \1; echo", commands, flags=re.M).replace("8080", str(port))


def test_the_readmes_first_commands(checkout):
    port = free_port()
    commands = code_blocks("README.md", "sh")[0]
    assert "\nmake test" in commands
    commands = on_port(commands.replace("\nmake test", "\n#"), port)
    done = checkout.shell(commands.replace("make ", f"{checkout.make} "), PORT=str(port))
    assert "up to date" in done.stdout
    assert replies_in(done.stdout)[0]["predictions"][0]["index"] in range(281, 286)  # the cats
    assert "\nStopped.\n" in done.stdout


def test_the_api_pages_requests(real):
    port = real.server.state.inference_url.rpartition(":")[2]
    commands = code_blocks("docs/api.md", "sh")[0]
    replies = replies_in(real.shell(on_port(commands, port)).stdout)
    assert len(replies) == commands.count("curl ")
    assert all(each["predictions"] for reply in replies for each in reply.get("results", [reply]))


def test_the_ocr_pages_requests(real):
    port = real.server.state.inference_url.rpartition(":")[2]
    whole, region = replies_in(
        real.shell(on_port(code_blocks("docs/ocr.md", "sh")[0], port)).stdout
    )
    assert whole["text"].startswith("SAMPLE BAKERY\nReceipt 2041, table 7\n")
    assert region["text"].replace(" ", "") == "TOTAL12.15"


def test_the_ocr_documents_pages_requests(real):
    port = real.server.state.inference_url.rpartition(":")[2]
    (reply,) = replies_in(
        real.shell(on_port(code_blocks("docs/ocr-documents.md", "sh")[0], port)).stdout
    )
    assert ["Flat white", "3.80"] in reply["pages"][0]["tables"][0]["rows"]
    assert (real.root / "receipt.pdf").read_bytes().startswith(b"%PDF")


def test_the_handler_page(zoo, server):
    port = server.state.inference_url.rpartition(":")[2]
    commands = code_blocks("docs/handlers.md", "sh")[1]
    shown = [json.loads(line) for line in code_blocks("docs/handlers.md", "json")[0].splitlines()]
    assert replies_in(zoo.shell(on_port(commands, port)).stdout) == shown


def test_the_handler_pages_box_is_in_the_original_images_pixels(folder):
    fixed_box = "\n    def predict(self, batch):\n        return np.array([[80, 80, 160, 320]])\n"
    folder.write("handlers/locator.py", code_blocks("docs/handlers.md", "python")[1] + fixed_box)
    folder.define("locator", handler="locator")
    folder.build("locator")
    with folder.load("locator") as model:
        photo = plain("red", (2000, 1400), "JPEG")  # large enough to be decoded at a smaller scale
        assert model.answer([photo]) == [{"box": [500, 350, 1000, 1400]}]


def test_every_yaml_key_is_documented():
    page = (ROOT / "docs/models.md").read_text()
    for section in (ModelSpec, NetworkSpec, PreprocessSpec, LimitsSpec, GpuSpec):
        for name, field in section.model_fields.items():
            assert re.search(rf"[`.]{field.alias or name}[`.]", page), name


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_in(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(page):
    """Each local link's file, and its anchor or an empty string."""
    text = re.sub(r"`.*?`", "", prose_of(page))
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
    return [(page.parent / path if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links_in(page)
        if not file.exists() or (anchor and anchor not in anchors_in(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {file for file, _ in links_in(readme)}
