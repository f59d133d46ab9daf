"""A program that renders one page of the PDF on its input, for pdf.py. It imports nothing of ours.

Without a page's index it prints the number of pages. With one, it prints a line of JSON, which has
the page's size and the text that no font could draw, and then the RGBX pixels. For a bad file it
exits with BAD_FILE or LOCKED, and prints a reason.
"""

import ctypes
import json
import math
import resource
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

BAD_FILE, LOCKED, NO_LIBRARY = 3, 4, 5  # exit statuses

try:
    import pypdfium2
    from pypdfium2 import raw as pdfium
except ModuleNotFoundError as missing:
    print(missing, file=sys.stderr)
    sys.exit(NO_LIBRARY)

DPI = 300
# A poster at 300 dpi would be far larger, and its text is large too.
MAX_PIXELS = 25e6
_MAX_MEMORY = 1536 * 2**20

# A page whose contents are finer than these has the wrong size, and is rendered as if it were A4.
_MAX_SCAN_DPI = 700
_MIN_TEXT_POINTS = 3
_A4_LENGTH = 842

_FIRST_NON_LATIN = "\u0250"
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_INVISIBLE = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
_TEXT_FIELDS = (pdfium.FPDF_FORMFIELD_TEXTFIELD, pdfium.FPDF_FORMFIELD_COMBOBOX)

Rect = tuple[float, float, float, float]  # left, bottom, right and top, in points


@dataclass
class Undrawn:
    """A line of text that no font can draw. `text` is empty if it can't be trusted."""

    text: str
    rect: Rect
    source: Any = field(default=None, repr=False)  # its text object, if it is in the page's content


def main(index: int | None = None, max_pixels: float = MAX_PIXELS) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    try:
        document = pypdfium2.PdfDocument(sys.stdin.buffer.read())
        if index is None:
            print(len(document))
            return
        _enable_forms(document)
        page = document[index]
        text = page.get_textpage()
        undrawn = [*_undrawn_content(page, text), *_undrawn_annotations(page)]
        most = math.sqrt(min(max_pixels, MAX_PIXELS) / math.prod(page.get_size()))
        # pypdfium2 rounds sizes up, and 792 points would come to 3300.0000000000005 pixels.
        scale = min(_scale(page, text), most) * (1 - 1e-9)
        bitmap = page.render(scale, rev_byteorder=True, prefer_bgrx=True)
        lines = [
            {"text": line.text, "box": _corners(line.rect, bitmap.get_posconv(page))}
            for line in undrawn
        ]
    except pypdfium2.PdfiumError as error:
        print(error, file=sys.stderr)
        sys.exit(LOCKED if error.err_code == pdfium.FPDF_ERR_PASSWORD else BAD_FILE)
    print(json.dumps({"size": [bitmap.width, bitmap.height], "undrawn": lines}), flush=True)
    sys.stdout.buffer.write(bitmap.buffer)


def _enable_forms(document: Any) -> None:
    """Make PDFium draw form fields, even in merged PDFs, which have fields but no form."""
    config = pdfium.FPDF_FORMFILLINFO(version=2)
    if handle := pdfium.FPDFDOC_InitFormFillEnvironment(document, config):
        document.formenv = pypdfium2.PdfFormEnv(handle, config)


def _scale(page: Any, text: Any) -> float:
    """Return the rendering scale, in pixels per point."""
    width, height = page.get_size()
    wanted = DPI / 72
    for image in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]):
        left, bottom, right, top = _bounds(image)
        if (area := (right - left) * (top - bottom)) > width * height / 4:
            own = math.sqrt(math.prod(image.get_px_size()) / area)
            wanted = max(wanted, own) if 72 * own > _MAX_SCAN_DPI else wanted
    count = text.count_chars()
    boxes = (text.get_charbox(index, loose=True) for index in range(0, count, 1 + count // 200))
    sizes = [max(right - left, top - bottom) for left, bottom, right, top in boxes if top > bottom]
    if sizes and median(sizes) < _MIN_TEXT_POINTS:
        wanted = math.inf
    return min(wanted, DPI / 72 * max(1, _A4_LENGTH / max(width, height)))


def _undrawn_content(page: Any, text: Any) -> list[Undrawn]:
    """Return the lines with a character that no installed font has, and erase them."""
    sources = [pdfium.FPDFText_GetTextObject(text, index) for index in range(text.count_chars())]
    lacking = {
        _address(source): source
        for index, source in enumerate(sources)
        if source and _lacks_glyph(text, index, source)
    }
    if not lacking:
        return []
    lines: list[Undrawn] = []
    unmapped, continues = set(), False
    for index, source in enumerate(sources):
        character = chr(pdfium.FPDFText_GetUnicode(text, index))
        if character == " " and continues:
            lines[-1].text += " "
        elif not source or _address(source) not in lacking or character.isspace():
            continues = False
        else:
            rect = text.get_charbox(index, loose=True)
            if not (continues and _is_beside(rect, lines[-1].rect)):
                lines.append(Undrawn("", rect, source))
            lines[-1].text += character
            lines[-1].rect, continues = _union(lines[-1].rect, rect), True
            if pdfium.FPDFText_HasUnicodeMapError(text, index):
                unmapped.add(len(lines) - 1)

    order, covers = _drawing_order(page)
    for number, line in enumerate(lines):
        drawn_at = order.get(_address(line.source), -1)
        # Text under a later shape may have been blacked out, and must not reach the reply.
        is_covered = any(at > drawn_at and _hides(cover, line.rect) for at, cover in covers)
        line.text = "" if is_covered or number in unmapped else line.text.strip()
    for source in lacking.values():
        pdfium.FPDFTextObj_SetTextRenderMode(source, pdfium.FPDF_TEXTRENDERMODE_INVISIBLE)
    return lines


def _lacks_glyph(text: Any, index: int, source: Any) -> bool:
    font = pdfium.FPDFTextObj_GetFont(source)
    is_invisible = pdfium.FPDFTextObj_GetTextRenderMode(source) in _INVISIBLE
    if is_invisible or pdfium.FPDFFont_GetIsEmbedded(font):
        return False
    if pdfium.FPDFText_HasUnicodeMapError(text, index):
        return True  # a substitute font draws other letters for it, or none
    code = pdfium.FPDFText_GetUnicode(text, index)
    is_printed = unicodedata.category(chr(code))[0] in "LNPS"
    return is_printed and not pdfium.FPDFFont_GetGlyphPath(font, code, 12)


def _drawing_order(page: Any) -> tuple[dict[int, int], list[tuple[int, Rect]]]:
    """Return each object's drawing position, by address, and the position and bounds of each image
    and filled shape."""
    order, covers = {}, []
    for turn, each in enumerate(page.get_objects()):
        order[_address(each.raw)] = turn
        fill = ctypes.c_int()
        pdfium.FPDFPath_GetDrawMode(each, fill, ctypes.c_int())
        if fill.value or each.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            covers.append((turn, _bounds(each)))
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


def _address(pointer: Any) -> int:
    return ctypes.addressof(pointer.contents)


def _bounds(page_object: Any) -> Rect:
    """Return an object's bounds on the page, even if it is nested in a form object."""
    rect: Rect = page_object.get_bounds()
    while page_object := page_object.container:
        rect = page_object.get_matrix().on_rect(*rect)
    return rect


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


def _corners(rect: Rect, positions: Any) -> list[tuple[int, int]]:
    left, bottom, right, top = rect
    corners = (left, top), (right, top), (right, bottom), (left, bottom)
    return [positions.to_bitmap(x, y) for x, y in corners]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
