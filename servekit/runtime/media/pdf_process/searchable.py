"""Adds an invisible text layer to a PDF's pages, and changes nothing that a viewer shows."""

import json
import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pikepdf
from pikepdf import Dictionary, Matrix, Name, Pdf

from .invisible_font import DESCENT, WIDTH, InvisibleFont

_OURS = Name("/ServekitText")  # names the font, and marks the layer's stream
_SHOWS_TEXT = ("Tj", "TJ", "'", '"')
_INVISIBLE = 3  # the text rendering mode

Json = dict[str, Any]


def is_signed(path: Path) -> bool:
    with Pdf.open(path) as pdf:
        root: Any = pdf.Root
        fields, seen = list(root.get("/AcroForm", {}).get("/Fields", [])), set()
        fields += [each for page in pdf.pages for each in page.obj.get("/Annots", [])]
        for field in fields:
            if isinstance(field, Dictionary) and not (field.is_indirect and field.objgen in seen):
                seen.add(field.objgen)
                if isinstance(value := field.get("/V"), Dictionary) and "/ByteRange" in value:
                    return True
                fields += list(field.get("/Kids", []))
        return "/DocMDP" in root.get("/Perms", {})


def add_text(path: Path, pages_file: str, target: str) -> None:
    """Each line of `pages_file` has a page's index, and its size and lines as in an OCR reply."""
    with Pdf.open(path) as pdf, Path(pages_file).open("rb") as lines:
        font = InvisibleFont(pdf)
        for index, reading in map(json.loads, lines):
            if reading["lines"]:
                _replace_layer(pdf, pdf.pages[index], reading, font)
        font.finish()
        pdf.save(
            target,
            stream_decode_level=None if pdf.is_encrypted else pikepdf.StreamDecodeLevel.none,
            fix_metadata_version=False,
            encryption=pdf.is_encrypted,  # keeps the owner's permissions
        )


def _replace_layer(pdf: Pdf, page: pikepdf.Page, reading: Json, font: InvisibleFont) -> None:
    contents = page.obj.get("/Contents", pikepdf.Array())
    streams = [contents] if isinstance(contents, pikepdf.Stream) else list(contents)
    page.obj.Contents = pikepdf.Array([each for each in streams if _OURS not in each])
    if (content := _without_invisible_text(page, set())) is not None:
        page.obj.Contents = pikepdf.Array([pdf.make_stream(content)])

    # Pages may share these dictionaries.
    resources = page.obj.Resources = Dictionary(dict(page.resources.items()))
    resources.Font = Dictionary({**resources.get("/Font", {}), str(_OURS): font.object})
    to_page = _pixels_to_page(page, reading["width"], reading["height"])
    shown = b"\n".join(each for line in reading["lines"] for each in _line(line, to_page, font))
    layer = pdf.make_stream(b"q BT %d Tr\n%b\nET Q\n" % (_INVISIBLE, shown))
    layer[_OURS] = True
    # First, since the page's own content may leave any transformation in force.
    page.contents_add(layer, prepend=True)


def _without_invisible_text(owner: Any, seen: set[tuple[int, int]]) -> bytes | None:
    """Return a page's or a form's content without an earlier OCR layer, or None if it has none.
    The forms that it draws are cleaned in place."""
    forms = owner.get("/Resources", {}).get("/XObject", {})
    instructions = pikepdf.parse_content_stream(owner)
    modes: list[object] = [0]
    dropped: set[int] = set()
    block, is_block_drawn = [], False
    for number, each in enumerate(instructions):
        operator = str(each.operator)
        if operator == "q":
            modes.append(modes[-1])
        elif operator == "Q" and len(modes) > 1:
            modes.pop()
        elif operator == "Tr" and each.operands:
            modes[-1] = each.operands[0]
        elif operator in _SHOWS_TEXT:
            block.append(number)
            is_block_drawn |= modes[-1] != _INVISIBLE
        elif operator == "ET":  # invisible text moves any drawn text that follows it in a block
            dropped.update(() if is_block_drawn else block)
            block, is_block_drawn = [], False
        elif operator == "Do" and each.operands:
            form = forms.get(each.operands[0])
            if form is not None and form.get("/Subtype") == Name.Form and form.objgen not in seen:
                seen.add(form.objgen)
                if (content := _without_invisible_text(form, seen)) is not None:
                    form.write(content)
    kept = [each for number, each in enumerate(instructions) if number not in dropped]
    return pikepdf.unparse_content_stream(kept) if dropped else None


def _pixels_to_page(page: pikepdf.Page, width: int, height: int) -> Matrix:
    """A rendering shows the part of the crop box that is on the medium, turned by /Rotate."""
    shown = pikepdf.Rectangle(page.cropbox) & pikepdf.Rectangle(page.mediabox)
    to_unit_square = Matrix(1 / width, 0, 0, -1 / height, -0.5, 0.5)
    turned = to_unit_square @ Matrix().rotated(int(page.obj.get("/Rotate", 0)) // 90 * 90)
    centre = (shown.llx + shown.urx) / 2, (shown.lly + shown.ury) / 2
    return turned @ Matrix(shown.width, 0, 0, shown.height, *centre)


def _line(line: Json, to_page: Matrix, font: InvisibleFont) -> Iterator[bytes]:
    """A line's words share one baseline and size, by which readers know them for a line."""
    start, end = (to_page.transform(tuple(corner)) for corner in line["box"][:2])
    along = Matrix().rotated(math.degrees(math.atan2(end[1] - start[1], end[0] - start[0])))
    to_line = to_page @ along.inverse()
    words, rest = [], line["text"]
    for word in line["words"]:
        xs, ys = zip(*(to_line.transform(tuple(corner)) for corner in word["box"]), strict=True)
        rest = rest.partition(word["text"])[2]
        words.append((min(xs), max(xs), min(ys), max(ys), word["text"], not rest[:1].strip()))
    if not words:
        return
    words.sort()
    bottom, top = min(word[2] for word in words), max(word[3] for word in words)
    size = max(top - bottom, 1.0)
    yield b"%b %.2f Tf" % (_OURS.unparse(), size)
    for number, (left, right, _, _, text, has_space) in enumerate(words):
        after = words[number + 1][0] if number + 1 < len(words) else right + size / 4
        if any(unicodedata.bidirectional(each) in ("R", "AL") for each in text):
            text = text[::-1]  # a PDF holds text as it is laid out
        pieces = [(text, left, right), (" ", right, after)] if has_space else [(text, left, after)]
        for piece, begin, finish in pieces:
            place = Matrix(1, 0, 0, 1, begin, bottom + DESCENT * size) @ along
            stretch = 100 * max(finish - begin, 0.1) / (len(piece) * WIDTH * size)
            yield b"%.5f %.5f %.5f %.5f %.2f %.2f Tm %.2f Tz <%b> Tj" % (
                *place.shorthand,
                stretch,
                font.encode(piece),
            )
