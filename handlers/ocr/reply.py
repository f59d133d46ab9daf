"""Writes a page's lines, tables and warnings as JSON, and a file's pages in the other formats."""

from collections.abc import Mapping, Sequence
from typing import Any

from servekit.runtime import Document, FileReply, NDArray

from . import markup
from .line import Line, Word
from .markdown import markdown
from .tables import Table

Json = dict[str, Any]
Size = tuple[int, int]

_WARNINGS = {
    "UnreadText": "Some text was found but not read, so it is missing or incomplete in the reply. "
    "It may be illegible, or in a script that needs another recogniser.",
    "MissingFont": "Some of the PDF's text is not in the reply, because its font is neither "
    "embedded nor on the server. Save the PDF with its fonts embedded.",
    "NoTextLayer": "The page has no usable text of its own. Read it with text_layer=auto.",
}
_MOST_PAGES_NAMED = 20
NEW_LAYER = "new_layer"  # in a page, until its PDF is written: OCR's lines merged with earlier ones
BLOCKS = "blocks"  # in a page, until its Markdown is written


def text_json(found: Line | Word, size: Size) -> Json:
    return {"text": found.text, "score": round(found.score, 4), "box": _in_pixels(found.box, size)}


def table_json(table: Table, size: Size) -> Json:
    layout = {"header_rows": table.header_rows, "spans": table.spans}
    return {"box": _in_pixels(table.box, size), "rows": table.rows} | layout


def warning_json(kind: str, boxes: Sequence[NDArray], size: Size) -> Json:
    return {"type": kind, "message": _WARNINGS[kind], "boxes": [_in_pixels(b, size) for b in boxes]}


def as_file(kind: str, document: Document, pages: Mapping[int, Json], text: str) -> FileReply:
    warning = _summary_of_warnings(pages)
    if kind == "text":
        return FileReply(f"{text}\n" if text else "", "text/plain; charset=utf-8", warning)
    if kind == "markdown":
        written = markdown([page.pop(BLOCKS) for page in pages.values()])
        return FileReply(written, "text/markdown; charset=utf-8", warning)
    if kind == "hocr":
        return FileReply(markup.hocr(pages), "text/html; charset=utf-8", warning)
    if kind == "alto":
        return FileReply(markup.alto(pages), "application/xml; charset=utf-8", warning)
    new = {
        index: page | {"lines": page.pop(NEW_LAYER, read_by_ocr(page))}
        for index, page in pages.items()
    }
    return FileReply(document.searchable_pdf(new), "application/pdf", warning)


def read_by_ocr(page: Json) -> list[Json]:
    return [e for e in page["lines"] if e.get("source", page.get("source", "ocr")) == "ocr"]


def _summary_of_warnings(pages: Mapping[int, Json]) -> str:
    numbers: dict[str, list[str]] = {}
    for page in pages.values():
        for warning in page.get("warnings", ()):
            numbers.setdefault(warning["type"], []).append(str(page["number"]))
    return "; ".join(
        f"{kind} on page {', '.join(each[:_MOST_PAGES_NAMED])}"
        + " and more" * (len(each) > _MOST_PAGES_NAMED)
        for kind, each in numbers.items()
    )


def _in_pixels(box: NDArray, size: Size) -> NDArray:
    pixels: NDArray = box.round().clip(0, size).astype(int)
    return pixels
