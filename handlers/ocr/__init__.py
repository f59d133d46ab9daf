"""OCR: a page's text in reading order, with each line's box and score. One module a stage."""

import json
from typing import Any

import cv2
import numpy as np
from pydantic import Field

from servekit.runtime import DocumentHandler, DocumentOptions, Image, output

from .detection import Detector
from .layout import in_rows
from .line import Line
from .orientation import read_oriented
from .recognition import Recogniser
from .regions import Regions, boxes_on
from .scale import find_boxes
from .trial import check_reading


class Ocr(DocumentHandler):
    class Options(DocumentOptions):
        min_score: float = Field(default=0.5, ge=0, le=1)
        regions: Regions | None = None

    def setup(self) -> None:
        cv2.setNumThreads(1)  # the cores belong to the other workers, and to the engine
        self.detector = Detector(self.networks["detector"], **self._settings("detector"))
        self.recogniser = Recogniser(self.networks["recogniser"], **self._settings("recogniser"))

    def check(self) -> None:
        check_reading(
            self.recogniser.characters, lambda page: self.read_page(page, self.Options())["text"]
        )

    def read_page(self, page: Image, options: Options) -> dict[str, Any]:
        if options.regions is None:
            boxes = find_boxes(self.detector, page)
            lines, angle = read_oriented(self.recogniser, page, boxes)
            kept = [line for line in lines if line.score >= options.min_score and not line.is_speck]
            rows = in_rows(kept, angle)
        else:
            # Every region keeps its place in the reply, so the caller can match them up.
            lines = self.recogniser.read(page, boxes_on(page, options.regions))
            rows = [[line if line.score >= options.min_score else line.blank()] for line in lines]
        return {
            "text": "\n".join(" ".join(line.text for line in row) for row in rows),
            "width": page.width,
            "height": page.height,
            "lines": [_as_json(line, page) for row in rows for line in row],
        }

    def combine(self, pages: list[dict[str, Any]], options: Options) -> dict[str, Any]:
        texts = [page.pop("text") for page in pages]
        return {"text": "\n\n".join(text for text in texts if text.strip()), "pages": pages}

    @output("text", "BYTES")
    def whole_text(self, reply: dict[str, Any]) -> str:
        return str(reply["text"])

    def _settings(self, network: str) -> Any:
        """What the build took from that network's inference.yml."""
        return json.loads(self.file(f"{network}.json").read_bytes())


def _as_json(line: Line, page: Image) -> dict[str, Any]:
    box = np.clip(line.box.round(), 0, page.size).astype(int)
    return {"text": line.text, "score": round(line.score, 4), "box": box}
