"""A page that has been read, and its part of the reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from PIL.Image import fromarray

from servekit.runtime import Image, NDArray, TextLayer

from .blocks import BlockFinder
from .layout import in_rows
from .line import Line, main_angle
from .own_text import is_symbol
from .reply import BLOCKS, Json, Size, table_json, text_json, warning_json
from .tables import find_tables
from .words import words_of


@dataclass
class Page:
    size: Size
    image: Image  # reduced, if no line was read from it
    rows: list[list[Line]]
    angle: float
    warnings: dict[str, list[NDArray]]  # the boxes that each kind concerns
    bullets: Sequence[NDArray] = ()

    @classmethod
    def of_layer(cls, layer: TextLayer, lines: Sequence[Line]) -> Self:
        angle = main_angle(lines)
        return cls(layer.size, fromarray(layer.rest), in_rows(lines, angle), angle, {})

    @property
    def lines(self) -> list[Line]:
        return [line for row in self.rows for line in row]

    def with_bullets(self, layer: TextLayer | None) -> Self:
        words = layer.words if layer else []
        return replace(self, bullets=[e.box for e in words if e.is_shown and is_symbol(e)])

    def as_json(self, has_words: bool, has_tables: bool, has_blocks: bool) -> Json:
        lines = [text_json(line, self.size) for line in self.lines]
        result = {
            "text": "\n".join(" ".join(line.text for line in row) for row in self.rows),
            "width": self.size[0],
            "height": self.size[1],
            "lines": lines,
        }
        needs_words = has_words or has_tables or has_blocks
        words = {line: words_of(self.image, line) for line in self.lines} if needs_words else {}
        for line, own in zip(lines, words.values() if has_words else (), strict=False):
            line["words"] = [text_json(word, self.size) for word in own]
        pairs = list(words.items()) if has_tables or has_blocks else []
        tables = find_tables(self.image, self.size, pairs, self.angle)
        if has_tables:
            result["tables"] = [table_json(table, self.size) for table in tables]
        if has_blocks:
            finder = BlockFinder(self.image, self.size, self.angle, words, self.bullets)
            result[BLOCKS] = finder.find(self.rows, tables)
        if self.warnings:
            result["warnings"] = [warning_json(*each, self.size) for each in self.warnings.items()]
        return result

    def with_sources(self, result: Json) -> Json:
        """Say whether the text came from the text layer alone, and if not, which lines did."""
        sources = ["text_layer" if line.is_own_text else "ocr" for line in self.lines]
        if "ocr" not in sources:
            return result | {"source": "text_layer"}
        for line, source in zip(result["lines"], sources, strict=True):
            line["source"] = source
        return result | {"source": "both"}
