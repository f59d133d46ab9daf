"""A PDF page's own text: its characters, their fonts, and the words that they form."""

import ctypes
import math
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from pypdfium2 import raw as pdfium

Rect = tuple[float, float, float, float]  # left, bottom, right and top, in points

_INVISIBLE = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
_LINE_END_HYPHEN = 2  # PDFium's code for one
_UNKNOWN = "\ufffd"
_FIRST_WIDE = "\u2e80"  # Chinese and Japanese follow, in which each character is a word
_HANGUL = ("\uac00", "\ud7af")
_MAX_GAP = 1  # within a word, in font sizes


class Run(NamedTuple):
    """One of the page's text objects."""

    handle: Any
    font: int  # its address
    is_drawn: bool
    has_own_font: bool
    angle: float  # anticlockwise
    size: float


class Character(NamedTuple):
    position: int
    text: str  # one UTF-16 unit
    run: Run | None  # None for the spaces and line ends that PDFium infers
    is_mapped: bool  # whether its font says which character it is


class PageText:
    def __init__(self, page: Any) -> None:
        self.source = page.get_textpage()
        self.characters: list[Character] = []
        self._runs: dict[int, Run] = {}
        self._fonts: dict[int, Any] = {}
        self.count_segments = cache(self._count_segments)
        raw = self.source.raw
        for index in range(self.source.count_chars()):
            code, handle = pdfium.FPDFText_GetUnicode(raw, index), None
            if code not in (10, 13, 32):
                handle = pdfium.FPDFText_GetTextObject(raw, index)
            text = "-" if code == _LINE_END_HYPHEN else chr(code) if code < 0x110000 else _UNKNOWN
            run = (self._runs.get(address(handle)) or self._add(handle, index)) if handle else None
            is_mapped = not (run and pdfium.FPDFText_HasUnicodeMapError(raw, index))
            self.characters.append(Character(index, text, run, is_mapped))

    def hide(self) -> None:
        for run in self._runs.values():
            if pdfium.FPDFTextObj_GetTextRenderMode(run.handle) < pdfium.FPDF_TEXTRENDERMODE_CLIP:
                pdfium.FPDFTextObj_SetTextRenderMode(run.handle, _INVISIBLE[0])

    def lacks_glyph(self, character: Character) -> bool:
        """Whether the character should be drawn, and no installed font has it."""
        run = character.run
        if run is None or run.has_own_font or not run.is_drawn:
            return False
        if not character.is_mapped:
            return True  # a substitute font draws other letters for it, or none
        is_printed = unicodedata.category(character.text)[0] in "LNPS"
        return is_printed and self.count_segments(run.font, character.text) < 0

    def glyph_shapes(self) -> dict[int, list[tuple[str, int]]]:
        """For each font, its characters with their outlines' lengths. These tell fonts apart."""
        shapes: dict[int, list[tuple[str, int]]] = {font: [] for font in self._fonts}
        for font, text in {(each.run.font, each.text) for each in self.characters if each.run}:
            shapes[font].append((text, self.count_segments(font, text)))
        return shapes

    def words(self, positions: Any) -> list[dict[str, Any]]:
        """The words in the order of drawing. Corners are pixels, clockwise from the top left."""
        origin, right, up = (positions.to_bitmap(x, y) for x, y in ((0, 0), (1e4, 0), (0, 1e4)))
        (a, b), (c, d) = ([(end[n] - origin[n]) / 1e4 for n in (0, 1)] for end in (right, up))

        def corners(sides: Rect, angle: float) -> list[tuple[float, float]]:
            cos, sin = math.cos(angle), math.sin(angle)
            turned = ((sides[i], sides[j]) for i, j in ((0, 3), (2, 3), (2, 1), (0, 1)))
            points = ((x * cos - y * sin, x * sin + y * cos) for x, y in turned)
            return [(origin[0] + a * x + c * y, origin[1] + b * x + d * y) for x, y in points]

        words = []
        for group, rects, follows_space in self._groups():
            first = group[0].run
            assert first
            left, bottom, right_, top = ink = _around(rects)
            baseline = self._baseline(group[0].position, first.angle)
            low, high = baseline - 0.25 * first.size, baseline + 0.85 * first.size
            line = left, min(bottom, low), right_, max(top, high)
            units = "".join(each.text if each.is_mapped else _UNKNOWN for each in group)
            words.append(
                {
                    "text": units.encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
                    "box": corners(ink, first.angle),
                    "line_box": corners(line, first.angle),
                    "font": first.font,
                    "is_drawn": first.is_drawn,
                    "lacks_glyph": not first.has_own_font and any(map(self.lacks_glyph, group)),
                    "follows_space": follows_space,
                }
            )
        return words

    def _groups(self) -> Iterator[tuple[list[Character], list[Rect], bool]]:
        """Each word's characters, their bounds along its direction, and whether a space led it."""
        group: list[Character] = []
        rects: list[Rect] = []
        follows_space = is_spaced = True
        sides = left, right, bottom, top = [ctypes.c_double() for _ in range(4)]
        for each in self.characters:
            if each.run is None or each.text.isspace():
                is_spaced = True
                continue
            pdfium.FPDFText_GetCharBox(self.source.raw, each.position, *sides)
            rect = _levelled((left.value, bottom.value, right.value, top.value), each.run.angle)
            is_spaced = is_spaced or not _continues(group[-1], rects[-1], each.run, rect)
            if is_spaced or _is_wide(each.text) or _is_wide(group[-1].text):
                if group:
                    yield group, rects, follows_space
                group, rects, follows_space, is_spaced = [], [], is_spaced, False
            group.append(each)
            rects.append(rect)
        if group:
            yield group, rects, follows_space

    def _baseline(self, index: int, angle: float) -> float:
        x, y = ctypes.c_double(), ctypes.c_double()
        pdfium.FPDFText_GetCharOrigin(self.source.raw, index, x, y)
        return y.value * math.cos(angle) - x.value * math.sin(angle)

    def _add(self, handle: Any, index: int) -> Run:
        font, matrix = pdfium.FPDFTextObj_GetFont(handle), pdfium.FS_MATRIX()
        pdfium.FPDFText_GetMatrix(self.source.raw, index, matrix)
        self._fonts[address(font)] = font
        run = self._runs[address(handle)] = Run(
            handle,
            address(font),
            is_drawn=pdfium.FPDFTextObj_GetTextRenderMode(handle) not in _INVISIBLE,
            has_own_font=bool(pdfium.FPDFFont_GetIsEmbedded(font)),
            angle=math.atan2(matrix.b, matrix.a),
            size=pdfium.FPDFText_GetFontSize(self.source.raw, index)
            * math.hypot(matrix.c, matrix.d),
        )
        return run

    def _count_segments(self, font: int, text: str) -> int:
        """The length of a character's outline, or -1 if the font has none for it."""
        outline = pdfium.FPDFFont_GetGlyphPath(self._fonts[font], ord(text), 12)
        return int(pdfium.FPDFGlyphPath_CountGlyphSegments(outline)) if outline else -1


def address(pointer: Any) -> int:
    return ctypes.addressof(pointer.contents)


def bounds_of(page_object: Any) -> Rect:
    """Return an object's bounds on the page, even if it is nested in a form object."""
    rect: Rect = page_object.get_bounds()
    while page_object := page_object.container:
        rect = page_object.get_matrix().on_rect(*rect)
    return rect


def _is_wide(text: str) -> bool:
    return _FIRST_WIDE <= text < "\ud800" and not _HANGUL[0] <= text <= _HANGUL[1]


def _continues(last: Character, before: Rect, run: Run, rect: Rect) -> bool:
    """Whether a character is next to the last one, on either side, as scripts run both ways."""
    assert last.run
    gap = max(rect[0] - before[2], before[0] - rect[2]) / (2 if _is_wide(last.text) else 1)
    is_level = abs(rect[1] - before[1]) < run.size and abs(run.angle - last.run.angle) < 0.1
    return is_level and gap < _MAX_GAP * run.size and run.is_drawn == last.run.is_drawn


def _levelled(rect: Rect, angle: float) -> Rect:
    if not angle:
        return rect
    cos, sin = math.cos(angle), math.sin(angle)
    points = [(x * cos + y * sin, y * cos - x * sin) for x in rect[::2] for y in rect[1::2]]
    return _around([(x, y, x, y) for x, y in points])


def _around(rects: list[Rect]) -> Rect:
    lefts, bottoms, rights, tops = zip(*rects, strict=True)
    return min(lefts), min(bottoms), max(rights), max(tops)
