"""OCR: a page's text in reading order, with each line's box and score. Each stage is a module."""

import json
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import cv2
from PIL.Image import fromarray
from pydantic import Field, ValidationInfo, field_validator

from servekit.runtime import (
    BadRequest,
    Document,
    DocumentHandler,
    DocumentOptions,
    Image,
    TextLayer,
    output,
)

from . import earlier_layer, fonts, own_text, reply
from .cleaning import cleaned
from .combs import with_combs_joined
from .detection import Detector
from .joining import join_overlapping
from .layout import in_rows
from .line import Line, main_angle
from .lone_marks import with_lone_marks
from .orientation import read_oriented
from .page import Page
from .proofreading import proofread
from .recognition import Recogniser
from .regions import Regions, boxes_on
from .reply import Json
from .scale import find_boxes
from .shapes import corrected
from .slope import row_slope
from .trial import check_reading
from .undrawn import undrawn_lines

_WATERMARK_PIXELS = 400  # along the page, at which the detector sees such large letters whole


class Ocr(DocumentHandler):
    task = "ocr"
    has_independent_pages = True

    class Options(DocumentOptions):
        min_score: float = Field(default=0.5, ge=0, le=1, description="The lowest score to keep.")
        regions: Regions | None = Field(
            default=None,
            description="Boxes to read instead of detecting text: [[left, top, right, bottom]].",
        )
        words: bool = Field(default=False, description="Give each line's words, with their boxes.")
        tables: bool = Field(default=False, description="Give each page's tables, as rows.")
        format: Literal["json", "text", "markdown", "hocr", "alto", "pdf"] = Field(
            default="json", description="The reply's format. pdf is a searchable PDF."
        )
        text_layer: Literal["ignore", "auto", "only"] = Field(
            default="ignore", description="Whether to take a PDF's own text in place of OCR."
        )

        @field_validator("text_layer")
        @classmethod
        def _needs_ocr(cls, value: str, known: ValidationInfo) -> str:
            if value != "ignore" and known.data.get("regions") is not None:
                raise ValueError("regions are always read by OCR, so leave out one of the two")
            if value == "only" and known.data.get("format") == "pdf":
                raise ValueError("it would add no text to the PDF, so use auto")
            return value

    def setup(self) -> None:
        cv2.setNumThreads(1)  # the cores belong to the other workers, and to the engine
        self.detector = Detector(self.networks["detector"], **self._settings("detector"))
        self.recogniser = Recogniser(self.networks["recogniser"], **self._settings("recogniser"))
        self._checked_fonts: WeakKeyDictionary[Document, list[fonts.CheckedFont]]
        self._checked_fonts = WeakKeyDictionary()

    def working_bytes(self, width: int, height: int) -> float:
        return 128 * 2**20 + 3 * width * height  # the engines keep buffers for each new shape

    def check(self) -> None:
        check_reading(
            self.recogniser.characters, lambda page: self.read_page(page, self.Options())["text"]
        )

    def read_document_page(self, document: Document, index: int, options: Options) -> Json:
        if options.format == "pdf" and document.is_signed:
            raise BadRequest(
                "The PDF is signed, and adding text to it would break the signature. Ask for "
                "another format, or send an unsigned copy."
            )
        if options.text_layer == "ignore" and options.format != "pdf":
            return self.read_page(document.page(index), options)
        layer = document.text_layer(index)
        if options.regions is None:  # a searchable PDF must not gain the text that it shows
            page = self._read_beside(layer, document, index, options)
        else:
            page = self.read_page(document.page(index), options)
        if options.format == "pdf" and layer and any(word.is_invisible for word in layer.words):
            lines = earlier_layer.merge(layer, reply.read_by_ocr(page), self.recogniser.known)
            page[reply.NEW_LAYER] = lines
        return page

    def _read_beside(
        self, layer: TextLayer | None, document: Document, index: int, options: Options
    ) -> Json:
        """Take the page's own text where it is real, and read the rest."""
        image = cache(partial(document.page, index))
        checked = self._checked_fonts.setdefault(document, [])
        readings = fonts.corrections(self.recogniser, layer, image, checked) if layer else None
        layer = None if readings is None else layer
        if options.text_layer == "only":
            return _from_layer_alone(layer, readings or {}, image, options)
        own = own_text.lines_of([word for word in layer.words if word.is_shown]) if layer else []
        if not (layer and own):
            return self.read_page(image(), options) | {"source": "ocr"}
        own, rest = [own_text.corrected(e, readings or {}) for e in own], fromarray(layer.rest)
        own = with_combs_joined(
            self.recogniser, rest, own, main_angle(own), rest.width / layer.size[0]
        )
        if layer.has_undrawn or own_text.has_other_marks(layer):
            page = self._read(document.page(index, without_text=True), options, own)
        else:
            page = Page.of_layer(layer, own)
        return page.with_sources(_as_json(page.with_bullets(layer), options))

    def read_page(self, page: Image, options: Options) -> Json:
        read = self._read if options.regions is None else self._read_regions
        return _as_json(read(page, options), options)

    def combine(self, pages: list[Json], options: Options) -> Json:
        texts = [page.pop("text") for page in pages]
        return {"text": "\n\n".join(text for text in texts if text.strip()), "pages": pages}

    def combine_document(
        self, document: Document, pages: Mapping[int, Json], options: Options
    ) -> Json:
        pages = {n: {"number": each.get("frame", n) + 1} | each for n, each in pages.items()}
        result = self.combine(list(pages.values()), options)
        if options.format != "json":
            result["document"] = reply.as_file(options.format, document, pages, result["text"])
            for line in (line for page in pages.values() for line in page["lines"]):
                if not options.words:
                    line.pop("words", None)
        return result

    @output("text", "BYTES")
    def whole_text(self, reply: Json) -> str:
        return str(reply["text"])

    def _read(self, image: Image, options: Options, own: Sequence[Line] = ()) -> Page:
        """`own` are lines of the page's text layer, which the image does not show."""
        undrawn = undrawn_lines(image)
        boxes = find_boxes(self.detector, image)
        if clean := cleaned(image, boxes, self._read_large):
            image, boxes = clean.page, find_boxes(self.detector, clean.page)
        lines, angle = read_oriented(self.recogniser, image, join_overlapping(boxes))
        angle = row_slope(image, lines, angle)
        lines = with_lone_marks(self.recogniser, image, lines, angle)
        lines = with_combs_joined(self.recogniser, image, self._proofread(image, lines), angle)
        lines += [*undrawn, *own, *(clean.watermark if clean else ())]
        kept = [line for line in lines if line.score >= options.min_score and not line.is_speck]
        angle = main_angle(kept) if own or not boxes else angle
        lost = [line for line in undrawn if not line.text]
        return Page(image.size, image, in_rows(kept, angle), angle, _warnings(lines, lost))

    def _proofread(self, image: Image, lines: Sequence[Line]) -> list[Line]:
        return [corrected(image, proofread(self.recogniser, image, line)) for line in lines]

    def _read_large(self, image: Image) -> list[Line]:
        boxes = join_overlapping(self.detector.detect(image, _WATERMARK_PIXELS / max(image.size)))
        return read_oriented(self.recogniser, image, boxes)[0]

    def _read_regions(self, image: Image, options: Options) -> Page:
        """Every region keeps its place in the reply, so the caller can match them up."""
        lines = self.recogniser.read(image, boxes_on(image, options.regions or []))
        lines = self._proofread(image, lines)
        rows = [[line if line.score >= options.min_score else line.blank()] for line in lines]
        warnings = _warnings(lines, undrawn_lines(image))
        return Page(image.size, image, rows, main_angle(lines), warnings)

    def _settings(self, network: str) -> Any:
        """Return the settings that the build took from a network's inference.yml."""
        return json.loads(self.file(f"{network}.json").read_bytes())


def _from_layer_alone(
    layer: TextLayer | None, readings: Mapping[bytes, Line], image: Any, options: Ocr.Options
) -> Json:
    """With no OCR to replace it, the invisible text of an earlier OCR counts too."""
    words = [e for e in layer.words if e.is_shown or e.is_invisible] if layer else []
    lines = [own_text.corrected(each, readings) for each in own_text.lines_of(words)]
    undrawn = undrawn_lines(image()) if layer and layer.has_undrawn else []
    lines += [line for line in undrawn if line.text]
    page = Page.of_layer(layer, lines) if layer else Page(image().size, image(), [], 0, {})
    page.warnings |= _warnings([], [line for line in undrawn if not line.text])
    if not lines:
        page.warnings["NoTextLayer"] = []
    return _as_json(page.with_bullets(layer), options) | {"source": "text_layer"}


def _warnings(lines: Sequence[Line], lost: Sequence[Line]) -> dict[str, list[Any]]:
    found = {"UnreadText": [line for line in lines if line.is_incomplete], "MissingFont": lost}
    return {kind: [line.box for line in each] for kind, each in found.items() if each}


def _as_json(page: Page, options: Ocr.Options) -> Json:
    has_words = options.words or options.format in ("hocr", "alto", "pdf")
    return page.as_json(has_words, options.tables, options.format == "markdown")
