"""A font for invisible text in any script: every character has the same box for its glyph."""

import io
from itertools import islice

from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from pikepdf import Dictionary, Name, Pdf, String

WIDTH, DESCENT = 0.5, 0.2  # in font sizes
_EM = 1000
_RIGHT, _BOTTOM, _TOP = round(WIDTH * _EM), round(-DESCENT * _EM), round((1 - DESCENT) * _EM)
_NAME = "ServekitInvisible"
_MOST_IN_A_SECTION = 100  # of a character map

_CHARACTER_MAP = b"""/CIDInit /ProcSet findresource begin 12 dict begin begincmap
/CIDSystemInfo << /Registry (Adobe) /Ordering (UCS) /Supplement 0 >> def
/CMapName /Adobe-Identity-UCS def /CMapType 2 def
1 begincodespacerange <0000> <FFFF> endcodespacerange
%b
endcmap CMapName currentdict /CMap defineresource pop end end
"""


class InvisibleFont:
    def __init__(self, pdf: Pdf) -> None:
        self._pdf = pdf
        self._codes: dict[str, int] = {}
        self.object = pdf.make_indirect(
            Dictionary(
                Type=Name.Font,
                Subtype=Name.Type0,
                BaseFont=Name(f"/{_NAME}"),
                Encoding=Name("/Identity-H"),
            )
        )

    def encode(self, text: str) -> bytes:
        """Return the text's codes in hexadecimal."""
        return b"".join(b"%04x" % self._codes.setdefault(c, len(self._codes) + 1) for c in text)

    def finish(self) -> None:
        """Write the font, once all its text has been encoded."""
        pairs = (
            b"<%04x> <%b>" % (code, character.encode("utf-16-be", "replace").hex().encode())
            for character, code in self._codes.items()
        )
        sections = []
        while section := list(islice(pairs, _MOST_IN_A_SECTION)):
            sections.append(b"%d beginbfchar\n%b\nendbfchar" % (len(section), b"\n".join(section)))
        stream, program = self._pdf.make_stream, _true_type()
        descriptor = Dictionary(
            Type=Name.FontDescriptor,
            FontName=self.object.BaseFont,
            Flags=5,  # fixed pitch, symbolic
            FontBBox=[0, _BOTTOM, _RIGHT, _TOP],
            ItalicAngle=0,
            Ascent=_TOP,
            Descent=_BOTTOM,
            CapHeight=_TOP,
            StemV=80,
            FontFile2=stream(program, Length1=len(program)),
        )
        glyphs = Dictionary(
            Type=Name.Font,
            Subtype=Name.CIDFontType2,
            BaseFont=self.object.BaseFont,
            CIDSystemInfo=Dictionary(
                Registry=String("Adobe"), Ordering=String("Identity"), Supplement=0
            ),
            FontDescriptor=self._pdf.make_indirect(descriptor),
            DW=_RIGHT,
            CIDToGIDMap=stream(b"\0\1" * (len(self._codes) + 1)),
        )
        self.object.DescendantFonts = [self._pdf.make_indirect(glyphs)]
        self.object.ToUnicode = stream(_CHARACTER_MAP % b"\n".join(sections))


def _true_type() -> bytes:
    """The glyph has two corner points and no area. PDFium selects by those bounds, and a viewer
    that draws selected text shows nothing."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, _BOTTOM))
    pen.lineTo((_RIGHT, _TOP))
    pen.closePath()
    names, builder = [".notdef", "box"], FontBuilder(_EM)
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({})
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (_RIGHT, 0)))
    builder.setupHorizontalHeader(ascent=_TOP, descent=_BOTTOM)
    builder.setupNameTable({"familyName": _NAME, "styleName": "Regular"})
    builder.setupPost()
    builder.save(file := io.BytesIO())
    return file.getvalue()
