"""Seeded PDFs of each kind of page that OCR tools are known to get wrong, with the right answers.

They use the standard fonts that every PDF viewer has.
"""

import io
import math
import random
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pikepdf
from fontTools.afmLib import AFM
from fontTools.agl import UV2AGL

from loadtests.benchmarks.table_pages import sentence

Rows = list[list[str]]

_FONTS = ("Helvetica", "Times-Roman", "Helvetica-Bold", "Times-Bold", "Courier")
_WIDTH, _HEIGHT = 420, 260
_RAISED = str.maketrans("123456789", "\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079")
_ACCENTED = (
    "d\u00e9p\u00f4t",
    "f\u00fcr",
    "re\u00e7u",
    "caf\u00e9",
    "ma\u00f1ana",
    "ao\u00fbt",
    "Br\u00fccke",
)
_ACCENTS = {
    "\u0301": "\u00b4",
    "\u0302": "\u02c6",
    "\u0308": "\u00a8",
    "\u0327": "\u00b8",
    "\u0303": "\u02dc",
}


class HardPage(NamedTuple):
    pdf: bytes
    text: str | None  # for a page with no table
    rows: Rows | None


@cache
def _metrics(font: str) -> AFM:
    return AFM(str(Path(matplotlib.get_data_path(), "fonts", "pdfcorefonts", f"{font}.afm")))


class _Sheet:
    """Places are in points from the top left."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.font, self.size = rng, rng.choice(_FONTS), rng.choice([9, 10, 11, 12])
        self.pitch = self.size * rng.uniform(1.45, 1.9)
        self.content: list[str] = []
        self.lies: dict[str, str] = {}  # characters that the font draws, and names as others

    def width(self, text: str, scale: float = 1) -> float:
        return sum(_metrics(self.font)[UV2AGL[ord(c)]][1] for c in text) * self.size * scale / 1000

    def write(
        self, x: float, y: float, text: str, scale: float = 1, turn: float = 0, state: str = ""
    ) -> float:
        """Returns where the text ends."""
        cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
        self.content.append(
            f"q {state} BT /F {self.size * scale} Tf {cos:f} {sin:f} {-sin:f} {cos:f} {x:f} "
            f"{_HEIGHT - y:f} Tm <{text.encode('cp1252').hex()}> Tj ET Q"
        )
        return x + self.width(text, scale)

    def rule(self, x: float, y: float, end_x: float, end_y: float, state: str = "") -> None:
        self.content.append(
            f"q 0.6 w {state} {x:f} {_HEIGHT - y:f} m {end_x:f} {_HEIGHT - end_y:f} l S Q"
        )

    def lines(self, lines: Sequence[str]) -> None:
        for number, line in enumerate(lines):
            self.write(30, 40 + number * self.pitch, line)

    def cells(
        self, rows: Rows, edges: Sequence[float], top: float = 40, is_right: bool = False
    ) -> None:
        for number, row in enumerate(rows):
            for column, text in enumerate(row):
                x = edges[column + 1] - self.width(text) if is_right and column else edges[column]
                self.write(x, top + number * self.pitch, text)

    def page(self, text: str | None = None, rows: Rows | None = None) -> HardPage:
        pdf, name = pikepdf.new(), pikepdf.Name
        font = pikepdf.Dictionary(
            Type=name.Font,
            Subtype=name.Type1,
            BaseFont=name(f"/{self.font}"),
            Encoding=name.WinAnsiEncoding,
        )
        if self.lies:
            pairs = " ".join(f"<{ord(a):02x}> <{ord(b):04x}>" for a, b in self.lies.items())
            font.ToUnicode = pdf.make_stream(
                f"begincmap {len(self.lies)} beginbfchar {pairs} endbfchar endcmap".encode()
            )
        page = pdf.add_blank_page(page_size=(_WIDTH, _HEIGHT))
        faint = pikepdf.Dictionary(Faint=pikepdf.Dictionary(ca=0.25))
        page.Resources = pikepdf.Dictionary(Font=pikepdf.Dictionary(F=font), ExtGState=faint)
        page.Contents = pdf.make_stream("\n".join(self.content).encode())
        pdf.save(file := io.BytesIO())
        return HardPage(file.getvalue(), text, rows)


def _amount(rng: random.Random) -> str:
    return f"{rng.uniform(1, 10 ** rng.randint(1, 4)):,.{rng.choice([0, 0, 1, 2])}f}"


def _figures(rng: random.Random, columns: int, rows: int = 5) -> Rows:
    heading = ["Item", *rng.sample(["Cost", "Paid", "Rate", "Tax", "Units"], columns)]
    return [
        heading,
        *([sentence(rng, 1), *(_amount(rng) for _ in heading[1:])] for _ in range(rows)),
    ]


def _grid(sheet: _Sheet, xs: Sequence[float], ys: Sequence[float], state: str = "") -> None:
    for x in xs:
        sheet.rule(x, ys[0], x, ys[-1], state)
    for y in ys:
        sheet.rule(xs[0], y, xs[-1], y, state)


def _ruled(sheet: _Sheet, cells: list[list[list[str]]], state: str = "") -> HardPage:
    xs, ys = [30, 150, 280, 400], [20.0]
    for row in cells:
        for x, lines in zip(xs, row, strict=False):
            for number, line in enumerate(lines, 1):
                sheet.write(x + 5, ys[-1] + number * 1.2 * sheet.size + 2, line)
        ys.append(ys[-1] + max(map(len, row)) * 1.2 * sheet.size + 8)
    _grid(sheet, xs, ys, state)
    return sheet.page(rows=[[" ".join(cell) for cell in row] for row in cells])


def upright_headings(sheet: _Sheet, rng: random.Random) -> HardPage:
    headings = [sentence(rng, rng.randint(1, 2)).split() for _ in range(rng.randint(4, 7))]
    rows = [
        [
            rng.choice(["Ash", "Elm", "Oak", "Birch"]),
            *(rng.choice(["66", "99", "18", "60", "12", "96"]) for _ in headings),
        ]
        for _ in range(3)
    ]
    xs = [30, *(90 + 42 * n for n in range(len(headings) + 1))]
    sheet.write(35, 104, "Pupil")
    for x, words in zip(xs[1:], headings, strict=False):
        for number, word in enumerate(words, 1):
            sheet.write(x + 3 + 1.15 * number * sheet.size, 104, word, turn=90)
    sheet.cells(rows, [x + 5 for x in xs], 110 + sheet.pitch / 2 + sheet.size / 3)
    _grid(sheet, xs, [25, *(110 + n * sheet.pitch for n in range(4))])
    return sheet.page(rows=[["Pupil", *map(" ".join, headings)], *rows])


def superscripts(sheet: _Sheet, rng: random.Random) -> HardPage:
    sheet.cells(rows := _figures(rng, 2), edges := [30, 150, 260])
    scale, rise = rng.uniform(0.58, 0.72), rng.uniform(0.3, 0.42) * sheet.size
    for number, row in enumerate(rows[1:], 1):
        column, mark = rng.choice([1, 2]), str(rng.choice([1, 1, 2, 3, 4, 6, 7]))
        sheet.write(
            edges[column] + sheet.width(row[column]), 40 + number * sheet.pitch - rise, mark, scale
        )
        row[column] += mark.translate(_RAISED)
    return sheet.page(rows=rows)


def leaders(sheet: _Sheet, rng: random.Random) -> HardPage:
    rows, dot = _figures(rng, rng.randint(1, 2)), rng.choice([".", ".", ". "])
    sheet.cells([["", *row[1:]] for row in rows], [30, 200, 290, 370], is_right=True)
    for number, row in enumerate(rows):
        room = 258 - sheet.width(row[0]) - sheet.width(row[1])
        sheet.write(
            30,
            40 + number * sheet.pitch,
            row[0] + dot * int(bool(number) * room / sheet.width(dot)),
        )
    return sheet.page(rows=rows)


def fake_bold(sheet: _Sheet, rng: random.Random) -> HardPage:
    lines = [f"{sentence(rng, 3)} 1,100.{rng.randint(10, 99)}" for _ in range(4)]
    offsets = [(0, 0), (0.3, 0), (0, 0.3), (0.3, 0.3)][: rng.choice([2, 4])]
    is_by_glyph = rng.random() < 0.5
    pieces = [
        (30 + sheet.width(line[:n]), 40 + number * sheet.pitch, line[n] if is_by_glyph else line)
        for number, line in enumerate(lines)
        for n in range(len(line) if is_by_glyph else 1)
    ]
    copies = [
        (n, m, x + dx, y + dy, text)
        for n, (x, y, text) in enumerate(pieces)
        for m, (dx, dy) in enumerate(offsets)
    ]
    for *_, x, y, text in sorted(copies, key=lambda e: e[1]) if rng.random() < 0.4 else copies:
        sheet.write(x, y, text)
    return sheet.page("\n".join(lines))


def watermark(sheet: _Sheet, rng: random.Random) -> HardPage:
    rows, word = _figures(rng, 3, 8), rng.choice(["CANCELLED", "DRAFT COPY", "SAMPLE", "SPECIMEN"])
    state = rng.choice(["0.8 g", "0.7 g", "1 0 0 rg /Faint gs", "/Faint gs"])
    sheet.cells(rows, [30, 120, 200, 290, 380], is_right=True)
    turn = rng.choice([0, 20, 30, 35])
    sheet.write(60, 120 + 3 * turn, word, 300 / sheet.width(word), turn, state)
    if "gs" not in state:  # an opaque watermark lies under the text
        sheet.content.insert(0, sheet.content.pop())
    return sheet.page(rows=rows)


def tight_columns(sheet: _Sheet, rng: random.Random) -> HardPage:
    rows, edges = _figures(rng, 3, 6), [30.0, 110.0]
    for column in list(zip(*rows, strict=True))[1:]:
        edges.append(edges[-1] + max(map(sheet.width, column)) + sheet.size * rng.uniform(0.5, 0.8))
    sheet.cells(rows, edges, is_right=True)
    return sheet.page(rows=rows)


def accents_apart(sheet: _Sheet, rng: random.Random) -> HardPage:
    lines, is_before = [" ".join(rng.sample(_ACCENTED, 4)) for _ in range(3)], rng.random() < 0.6
    for number, line in enumerate(lines):
        x, y = 30.0, 40 + number * sheet.pitch
        for letter, *marks in (list(unicodedata.normalize("NFD", each)) for each in line):
            over = [
                (x + (sheet.width(letter) - sheet.width(_ACCENTS[m])) / 2, _ACCENTS[m])
                for m in marks
            ]
            for place, piece in [*over, (x, letter)] if is_before else [(x, letter), *over]:
                sheet.write(place, y, piece)
            x += sheet.width(letter)
    return sheet.page("\n".join(lines))


def wrong_glyph(sheet: _Sheet, rng: random.Random) -> HardPage:
    lines = [f"{sentence(rng, 5)} {rng.randint(100, 9999)}" for _ in range(5)]
    rare = rng.choice(sorted(set(lines[-1]) - set(lines[0]) - set("01il")) or "e")
    sheet.lies[rare] = "x" if rare.isalpha() else str((int(rare) + 3) % 8 + 2)
    sheet.lines(lines)
    return sheet.page("\n".join(lines))


def two_figures(sheet: _Sheet, rng: random.Random) -> HardPage:
    cells = [
        [[sentence(rng, 1)], [_amount(rng), f"({_amount(rng)})"], [_amount(rng)]] for _ in range(4)
    ]
    return _ruled(sheet, [[["Tenant"], ["Period"], ["Rent"]], *cells])


def dotted_rules(sheet: _Sheet, rng: random.Random) -> HardPage:
    cells = [
        [[sentence(rng, 1) for _ in range(rng.randint(1, 2))] for _ in range(3)] for _ in range(5)
    ]
    return _ruled(
        sheet, cells, rng.choice(["[1 2] 0 d", "[3 2] 0 d", "1 w 1 J [0 2.5] 0 d", "[1 1] 0 d"])
    )


def _groups(rng: random.Random) -> list[Rows]:
    return [
        [
            [sentence(rng, 1) * (not n), sentence(rng, 1), sentence(rng, 1)]
            for n in range(rng.randint(2, 3))
        ]
        for _ in range(3)
    ]


def merged_rows(sheet: _Sheet, rng: random.Random) -> HardPage:
    groups, xs, y = [[["Region", "Town", "Trade"]], *_groups(rng)], [30, 130, 230, 330], 20.0
    ys, drop = [y], sheet.pitch / 2 + sheet.size / 3
    for group in groups:
        sheet.write(35, y + (len(group) - 1) * sheet.pitch / 2 + drop, group[0][0])
        sheet.cells([row[1:] for row in group], [135, 235], y + drop)
        for _ in group:
            sheet.rule(xs[1], y := y + sheet.pitch, xs[-1], y)
        ys.append(y)
    _grid(sheet, xs, ys)
    return sheet.page(rows=[row for group in groups for row in group])


def grouped(sheet: _Sheet, rng: random.Random) -> HardPage:
    rows = [["Team", "Member", "Role"], *(row for group in _groups(rng) for row in group)]
    sheet.pitch = sheet.size * rng.uniform(1.2, 1.6)
    sheet.cells(rows, [30, 130, 230])
    return sheet.page(rows=rows)


def underscores(sheet: _Sheet, rng: random.Random) -> HardPage:
    forms = ["def __{}__(self, _{}):", "{}_{}@example.org", "file {}_v2_{}.dwg", "max_{} = _{}"]
    lines = [each.format(*sentence(rng, 2).lower().split()) for each in forms]
    sheet.lines(lines)
    depth = 40 + sheet.pitch + rng.uniform(0.18, 0.26) * sheet.size
    sheet.rule(30, depth, 30 + sheet.width(lines[1]), depth)
    return sheet.page("\n".join(lines))


def codes(sheet: _Sheet, rng: random.Random) -> HardPage:
    """Where a code is misread, its score must be low."""
    parts = ([rng.choice("BKR"), *rng.sample("00OO2458", 5), "7"] for _ in range(5))
    sheet.lines(lines := [f"{sentence(rng, 1)} {''.join(each)}" for each in parts])
    return sheet.page("\n".join(lines))


def comb(sheet: _Sheet, rng: random.Random) -> HardPage:
    fields = [
        ("Member", str(rng.randint(10**6, 10**8))),
        ("Born", "09111987"),
        ("Name", rng.choice(["HOLLIS", "MOORE", "BROWN"])),
    ]
    side = sheet.size * rng.uniform(1.4, 2)
    for number, (label, value) in enumerate(fields):
        top = 30 + number * side * 1.7
        sheet.write(30, y := top + side / 2 + sheet.size / 3, label)
        for place, character in enumerate(value):
            sheet.write(110 + (place + 0.5) * side - sheet.width(character) / 2, y, character)
        _grid(sheet, [110 + n * side for n in range(len(value) + 1)], [top, top + side])
    return sheet.page("\n".join(map(" ".join, fields)))


KINDS: dict[str, Callable[[_Sheet, random.Random], HardPage]] = {
    each.__name__: each
    for each in (
        *(upright_headings, superscripts, leaders, fake_bold, watermark, tight_columns),
        *(accents_apart, wrong_glyph, two_figures, merged_rows, dotted_rules, grouped),
        *(underscores, codes, comb),
    )
}


def hard_page(kind: str, seed: int) -> HardPage:
    rng = random.Random(f"{kind} {seed}")
    return KINDS[kind](_Sheet(rng), rng)
