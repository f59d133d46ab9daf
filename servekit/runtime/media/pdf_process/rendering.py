"""Renders a PDF's pages with PDFium. Each command returns its facts and its bytes."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import pypdfium2
from pypdfium2 import raw as pdfium

from . import undrawn
from .characters import PageText, bounds_of

DPI = 300
# A poster at 300 dpi would be far larger, and its text is large too.
MAX_PIXELS = 25e6
_PREVIEW_REDUCTION = 3
_FAR = 1e4  # points; PDFium rounds a position to whole pixels

# A page whose contents are finer than these has the wrong size, and is rendered as if it were A4.
_MAX_SCAN_DPI = 700
_MIN_TEXT_POINTS = 3
_A4_LENGTH = 842

_PAGES_BEFORE_REOPENING = 16  # PDFium keeps every stream that it has read


class Renderer:
    def __init__(self, path: Path) -> None:
        self._path, self._pages_read = path, 0
        self._document = self._open()

    def count_pages(self) -> tuple[int, bytes]:
        return len(self._document), b""

    def size(self, index: int, max_pixels: float) -> tuple[Any, bytes]:
        with self._page(index, max_pixels) as (page, _, scale):
            return [math.ceil(side * scale) for side in page.get_size()], b""

    def render(self, index: int, max_pixels: float, without_text: bool) -> tuple[Any, Any]:
        """The page's RGBX pixels, and the lines that no font could draw."""
        with self._page(index, max_pixels) as (page, text, scale):
            lines = undrawn.take_lines(page, text)
            if without_text:
                text.hide()
            bitmap = page.render(scale, rev_byteorder=True, prefer_bgrx=True)
            positions = bitmap.get_posconv(page)
            found = [{"text": e.text, "box": undrawn.corners(e.rect, positions)} for e in lines]
            return {"size": [bitmap.width, bitmap.height], "undrawn": found}, bitmap.buffer

    def text_layer(self, index: int, max_pixels: float) -> tuple[Any, bytes]:
        """The page's characters, and two small grey renderings: with its text, and without."""
        with self._page(index, max_pixels) as (page, text, scale):
            size = [math.ceil(side * scale) for side in page.get_size()]
            positions, columns = pypdfium2.PdfPosConv(page, (0, 0, *size, 0)), text.columns()
            origin, *ends = (positions.to_bitmap(*e) for e in ((0, 0), (_FAR, 0), (0, _FAR)))
            facts = {
                "size": size,
                "origin": origin,
                "axes": [[(end[n] - origin[n]) / _FAR for n in (0, 1)] for end in ends],
                "runs": [(e.font, e.is_drawn, e.angle, e.size, e.is_bold) for e in text.runs],
                "fonts": text.glyph_shapes(),
                "has_undrawn": bool(undrawn.take_lines(page, text)),
            }
            if not text.runs:
                return facts | {"preview": [0, 0]}, b""
            whole = page.render(scale / _PREVIEW_REDUCTION, grayscale=True)
            text.hide()
            rest = page.render(scale / _PREVIEW_REDUCTION, grayscale=True)
            facts["preview"] = [whole.height, whole.width]
            return facts, b"".join([whole.buffer, rest.buffer, columns])

    @contextmanager
    def _page(self, index: int, max_pixels: float) -> Iterator[tuple[Any, PageText, float]]:
        self._pages_read += 1
        if self._pages_read % _PAGES_BEFORE_REOPENING == 0:
            self._document.close()
            self._document = self._open()
        with closing(self._document[index]) as page, undrawn.restoring_annotations(page):
            text = PageText(page)
            most = math.sqrt(min(max_pixels, MAX_PIXELS) / math.prod(page.get_size()))
            # pypdfium2 rounds sizes up, and 792 points would come to 3300.0000000000005 pixels.
            yield page, text, min(_scale(page, text.source), most) * (1 - 1e-9)

    def _open(self) -> Any:
        document = pypdfium2.PdfDocument(self._path.open("rb"), autoclose=True)
        # Makes PDFium draw form fields, even in merged PDFs, which have fields but no form.
        config = pdfium.FPDF_FORMFILLINFO(version=2)
        if handle := pdfium.FPDFDOC_InitFormFillEnvironment(document, config):
            document.formenv = pypdfium2.PdfFormEnv(handle, config)
        return document


def _scale(page: Any, text: Any) -> float:
    """Return the rendering scale, in pixels per point."""
    width, height = page.get_size()
    wanted = DPI / 72
    for image in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]):
        left, bottom, right, top = bounds_of(image)
        if (area := (right - left) * (top - bottom)) > width * height / 4:
            own = math.sqrt(math.prod(image.get_px_size()) / area)
            wanted = max(wanted, own) if 72 * own > _MAX_SCAN_DPI else wanted
    count = text.count_chars()
    boxes = (text.get_charbox(index, loose=True) for index in range(0, count, 1 + count // 50))
    sizes = [max(right - left, top - bottom) for left, bottom, right, top in boxes if top > bottom]
    if sizes and median(sizes) < _MIN_TEXT_POINTS:
        wanted = math.inf
    return min(wanted, DPI / 72 * max(1, _A4_LENGTH / max(width, height)))
