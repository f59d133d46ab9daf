"""Finds a page's text that no font can draw, which would otherwise vanish in rendering."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from pypdfium2 import raw as pdfium

from .characters import PageText, Rect, address, bounds_of

_FIRST_NON_LATIN = "\u0250"
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_TEXT_FIELDS = (pdfium.FPDF_FORMFIELD_TEXTFIELD, pdfium.FPDF_FORMFIELD_COMBOBOX)


@dataclass
class Undrawn:
    """A line of text that no font can draw. `text` is empty if it can't be trusted."""

    text: str
    rect: Rect
    source: Any = field(default=None, repr=False)  # its text object, if it is in the page's content


def take_lines(page: Any, text: PageText) -> list[Undrawn]:
    """Return the lines that no font can draw, and erase them from the page."""
    return [*_undrawn_content(page, text), *_undrawn_annotations(page)]


@contextmanager
def restoring_annotations(page: Any) -> Iterator[None]:
    """Erasing an annotation changes the open document, whose page may be read again."""
    count = pdfium.FPDFPage_GetAnnotCount(page)
    annotations = [pdfium.FPDFPage_GetAnnot(page, index) for index in range(count)]
    flags = [pdfium.FPDFAnnot_GetFlags(each) for each in annotations]
    yield
    for annotation, each in zip(annotations, flags, strict=True):
        pdfium.FPDFAnnot_SetFlags(annotation, each)
        pdfium.FPDFPage_CloseAnnot(annotation)


def _undrawn_content(page: Any, text: PageText) -> list[Undrawn]:
    """Return the lines with a character that no installed font has, and erase them."""
    runs = (text.runs[number] for number in compress(text.run_numbers, text.lacks_glyph))
    lacking = {address(run.handle): run.handle for run in runs}
    if not lacking:
        return []
    lines: list[Undrawn] = []
    unmapped, continues = set(), False
    for index, (character, run) in enumerate(text.characters()):
        if character == " " and continues:
            lines[-1].text += " "
        elif not run or address(run.handle) not in lacking or character.isspace():
            continues = False
        else:
            rect = text.source.get_charbox(index, loose=True)
            if not (continues and _is_beside(rect, lines[-1].rect)):
                lines.append(Undrawn("", rect, run.handle))
            lines[-1].text += character
            lines[-1].rect, continues = _union(lines[-1].rect, rect), True
            if text.is_unmapped[index]:
                unmapped.add(len(lines) - 1)

    order, covers = _drawing_order(page)
    for number, line in enumerate(lines):
        drawn_at = order.get(address(line.source), -1)
        # Text under a later shape may have been blacked out, and must not reach the reply.
        is_covered = any(at > drawn_at and _hides(cover, line.rect) for at, cover in covers)
        line.text = "" if is_covered or number in unmapped else line.text.strip()
    for source in lacking.values():
        pdfium.FPDFTextObj_SetTextRenderMode(source, pdfium.FPDF_TEXTRENDERMODE_INVISIBLE)
    return lines


def _drawing_order(page: Any) -> tuple[dict[int, int], list[tuple[int, Rect]]]:
    """Return each object's drawing position, by address, and the position and bounds of each image
    and filled shape."""
    order, covers = {}, []
    for turn, each in enumerate(page.get_objects()):
        order[address(each.raw)] = turn
        fill = ctypes.c_int()
        pdfium.FPDFPath_GetDrawMode(each, fill, ctypes.c_int())
        if fill.value or each.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            covers.append((turn, bounds_of(each)))
    return order, covers


def _undrawn_annotations(page: Any) -> Iterator[Undrawn]:
    """Yield and erase the non-Latin fields and typed notes that have no embedded font."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        value = _typed_text(page.formenv, annotation)
        is_latin = all(c < _FIRST_NON_LATIN or not c.isalpha() for c in value)
        if not is_latin and not _has_own_font(annotation):
            pdfium.FPDFAnnot_GetRect(annotation, rect := pdfium.FS_RECTF())
            pdfium.FPDFAnnot_SetFlags(annotation, _UNSEEN)
            rows = [row.strip() for row in value.splitlines() if row.strip()]
            pitch = (rect.top - rect.bottom) / len(rows)
            for number, row in enumerate(rows):
                top = rect.top - number * pitch
                yield Undrawn(row, (rect.left, top - pitch, rect.right, top))
        pdfium.FPDFPage_CloseAnnot(annotation)


def _typed_text(forms: Any, annotation: Any) -> str:
    """Return the text that a viewer shows in a text field or a typed note."""
    if pdfium.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
        return ""
    if pdfium.FPDFAnnot_GetSubtype(annotation) == pdfium.FPDF_ANNOT_FREETEXT:
        return _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if pdfium.FPDFAnnot_GetFormFieldType(forms, annotation) not in _TEXT_FIELDS:
        return ""
    if pdfium.FPDFAnnot_GetFormFieldFlags(forms, annotation) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    return _string(pdfium.FPDFAnnot_GetFormFieldValue, forms, annotation)


def _has_own_font(annotation: Any) -> bool:
    count = pdfium.FPDFAnnot_GetObjectCount(annotation)
    parts = (pdfium.FPDFAnnot_GetObject(annotation, index) for index in range(count))
    fonts = [font for part in parts if (font := pdfium.FPDFTextObj_GetFont(part))]
    return bool(fonts) and all(map(pdfium.FPDFFont_GetIsEmbedded, fonts))


def _string(getter: Any, *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer)[:-2].decode("utf-16-le", errors="replace")


def _union(a: Rect, b: Rect) -> Rect:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


def _is_beside(character: Rect, line: Rect) -> bool:
    """Whether a character lies within its own size of a line."""
    size = max(character[2] - character[0], character[3] - character[1])
    return all(
        character[n] - size < line[n + 2] and line[n] < character[n + 2] + size for n in (0, 1)
    )


def _hides(cover: Rect, line: Rect) -> bool:
    """Whether a shape covers over half a character of the line. An underline does not."""
    overlaps = [min(cover[n + 2], line[n + 2]) - max(cover[n], line[n]) for n in (0, 1)]
    return min(overlaps) > min(line[2] - line[0], line[3] - line[1]) / 2


def corners(rect: Rect, positions: Any) -> list[tuple[int, int]]:
    left, bottom, right, top = rect
    corners = (left, top), (right, top), (right, bottom), (left, bottom)
    return [positions.to_bitmap(x, y) for x, y in corners]
