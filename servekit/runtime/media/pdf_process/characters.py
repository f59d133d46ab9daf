"""A PDF page's own text: its characters, their fonts and their places."""

import ctypes
import math
import re
import unicodedata
from array import array
from collections import deque
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import repeat
from typing import Any, NamedTuple

from pypdfium2 import raw as pdfium

Rect = tuple[float, float, float, float]  # left, bottom, right and top, in points

_INVISIBLE = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
_LINE_END_HYPHEN = 2  # PDFium's code for one
_SPACES = (10, 13, 32)  # PDFium infers most of these, so they belong to no text object
_UNKNOWN = 0xFFFD
_BOLD_NAME = re.compile(rb"bold|black|heavy|demi|cmbx|-medi\b", re.IGNORECASE)
_COPY_OFFSET = 0.15  # in font sizes; overprinted text lies this near its original


class Run(NamedTuple):
    """One of the page's text objects."""

    handle: Any
    font: int  # its address
    is_drawn: bool
    has_own_font: bool
    angle: float  # anticlockwise
    size: float
    is_bold: bool


class PageText:
    """The lists have an item for each of the page's characters, which is a UTF-16 unit."""

    def __init__(self, page: Any) -> None:
        self._page, self.source = page, page.get_textpage()
        self._count = self.source.count_chars()
        self._fonts: dict[int, Any] = {}
        self._count_segments = cache(self._segments_of)
        self.codes = [
            ord("-") if code == _LINE_END_HYPHEN else code if code < 0x110000 else _UNKNOWN
            for code in self._for_each(pdfium.FPDFText_GetUnicode, ctypes.c_uint)
        ]
        objects = self._for_each(pdfium.FPDFText_GetTextObject, ctypes.c_void_p)
        owners = [None if c in _SPACES else o for c, o in zip(self.codes, objects, strict=True)]
        firsts = {owner: index for index, owner in reversed([*enumerate(owners)]) if owner}
        self.runs = [self._run_at(index) for index in firsts.values()]
        numbers = {owner: number for number, owner in enumerate(firsts)}
        self.run_numbers = [numbers.get(owner, -1) for owner in owners]

    @cached_property
    def is_unmapped(self) -> list[int]:
        """Whether a character's font does not say which character it is."""
        return self._for_each(pdfium.FPDFText_HasUnicodeMapError, ctypes.c_int)

    @cached_property
    def lacks_glyph(self) -> list[bool]:
        """Whether a character should be drawn, and no installed font has it."""
        fonts = {n: e.font for n, e in enumerate(self.runs) if e.is_drawn and not e.has_own_font}

        @cache
        def is_lacking(font: int, code: int) -> bool:
            is_printed = unicodedata.category(chr(code))[0] in "LNPS"
            return is_printed and self._count_segments(font, code) < 0

        if not fonts:
            return [False] * self._count
        # For an unmapped character, a substitute font draws other letters, or none.
        rows = zip(self.run_numbers, self.codes, self.is_unmapped, strict=True)
        return [n in fonts and (bool(bad) or is_lacking(fonts[n], code)) for n, code, bad in rows]

    def characters(self) -> Iterator[tuple[str, Run | None]]:
        for code, number in zip(self.codes, self.run_numbers, strict=True):
            yield chr(code), self.runs[number] if number >= 0 else None

    def hide(self) -> None:
        for handle in [*(run.handle for run in self.runs), *self._copies()]:
            if pdfium.FPDFTextObj_GetTextRenderMode(handle) < pdfium.FPDF_TEXTRENDERMODE_CLIP:
                pdfium.FPDFTextObj_SetTextRenderMode(handle, _INVISIBLE[0])

    def _copies(self) -> Iterator[Any]:
        """The text objects that overprint others for a bold look. PDFium's text leaves some out."""
        sizes = {address(run.handle): run.size for run in self.runs}
        recent: deque[tuple[Any, float]] = deque(maxlen=8)
        for each in self._page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT]):
            if size := sizes.get(address(each.raw)):
                recent.append((each, _COPY_OFFSET * size))
            elif any(math.dist(bounds_of(each), bounds_of(e)) < 2 * most for e, most in recent):
                yield each.raw

    def glyph_shapes(self) -> dict[int, list[tuple[str, int]]]:
        """For each font, its characters with their outlines' lengths. These tell fonts apart."""
        shapes: dict[int, list[tuple[str, int]]] = {font: [] for font in self._fonts}
        pairs = zip(self.run_numbers, self.codes, strict=True)
        for font, code in {(self.runs[number].font, code) for number, code in pairs if number >= 0}:
            shapes[font].append((chr(code), self._count_segments(font, code)))
        return shapes

    def columns(self) -> bytes:
        """The characters as columns of doubles, which layer_characters.py reads."""
        table = array("d", self.codes + self.run_numbers + self.is_unmapped + self.lacks_glyph)
        for function, count in (
            (pdfium.FPDFText_GetCharBox, 4),
            (pdfium.FPDFText_GetCharOrigin, 2),
        ):
            length = table.itemsize * self._count
            values = array("d", bytes(count * length))
            starts = (values.buffer_info()[0] + n * length for n in range(count))
            self._for_each(function, None, *(range(e, e + length, table.itemsize) for e in starts))
            table += values
        return table.tobytes()

    def _for_each(self, function: Any, result: Any, *addresses: range) -> list[Any]:
        """Call a function of PDFium's on every character. Plain addresses in place of ctypes'
        pointers make that three times as fast."""
        kinds = ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * len(addresses)
        call = ctypes.cast(function, ctypes.PYFUNCTYPE(result, *kinds))
        return list(map(call, repeat(address(self.source.raw)), range(self._count), *addresses))

    def _run_at(self, index: int) -> Run:
        raw, matrix = self.source.raw, pdfium.FS_MATRIX()
        handle = pdfium.FPDFText_GetTextObject(raw, index)
        font = pdfium.FPDFTextObj_GetFont(handle)
        pdfium.FPDFText_GetMatrix(raw, index, matrix)
        self._fonts[address(font)] = font
        pdfium.FPDFFont_GetBaseFontName(font, name := ctypes.create_string_buffer(128), len(name))
        mode = pdfium.FPDFTextObj_GetTextRenderMode(handle)
        return Run(
            handle,
            address(font),
            is_drawn=mode not in _INVISIBLE,
            has_own_font=bool(pdfium.FPDFFont_GetIsEmbedded(font)),
            angle=math.atan2(matrix.b, matrix.a),
            size=pdfium.FPDFText_GetFontSize(raw, index) * math.hypot(matrix.c, matrix.d),
            is_bold=bool(_BOLD_NAME.search(name.value))
            or mode == pdfium.FPDF_TEXTRENDERMODE_FILL_STROKE,
        )

    def _segments_of(self, font: int, code: int) -> int:
        """The length of a character's outline, or -1 if the font has none for it."""
        outline = pdfium.FPDFFont_GetGlyphPath(self._fonts[font], code, 12)
        return int(pdfium.FPDFGlyphPath_CountGlyphSegments(outline)) if outline else -1


def address(pointer: Any) -> int:
    return ctypes.addressof(pointer.contents)


def bounds_of(page_object: Any) -> Rect:
    """Return an object's bounds on the page, even if it is nested in a form object."""
    rect: Rect = page_object.get_bounds()
    while page_object := page_object.container:
        rect = page_object.get_matrix().on_rect(*rect)
    return rect
