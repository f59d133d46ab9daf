"""OCR: a document's text, and for each page its lines with their boxes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image

from servekit.common.input_files import DOCUMENT_SUFFIXES
from servekit.common.intervals import Interval
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.samples import RECEIPT_FILE
from servekit.runtime.record import Limits
from servekit.tasks.base import Evaluation, Progress, Task
from servekit.tasks.ocr.drawing import draw_reply
from servekit.tasks.ocr.evaluation import evaluate
from servekit.tasks.ocr.tables import tables_as_csv
from servekit.tasks.ocr.transcripts import read_transcripts
from servekit.tasks.ocr.word_f1 import count_words, word_f1
from servekit.tasks.page_warnings import page_number


class Ocr(Task):
    name = "ocr"
    exporter = "servekit.tasks.ocr.export.OcrExporter"
    suffixes = DOCUMENT_SUFFIXES
    agreement_means = "the word F1 of one version's text against the other's"
    samples = (RECEIPT_FILE,)

    def check(self, result: Any) -> bool:
        boxes = [line["box"] for page in result["pages"] for line in page["lines"]]
        has_text = isinstance(result["text"], str)
        return has_text and bool(result["pages"]) and all(len(box) == 4 for box in boxes)

    def recognises(self, result: Any) -> bool:
        return self.is_valid(result)

    def describe(self, result: Any) -> list[str]:
        return str(result["text"]).splitlines() or ["(no text)"]

    def draw(
        self, data: bytes, result: Any, options: Mapping[str, object], limits: Limits
    ) -> Iterator[tuple[str, Image]]:
        for page, picture in draw_reply(data, result, options, limits):
            is_only_page = page == 1 and len(result["pages"]) == 1
            yield "" if is_only_page else f".page{page}", picture

    def tables(self, result: Any, options: Mapping[str, object]) -> Iterator[tuple[str, bytes]]:
        numbers = [
            e.get("number") or page_number(n, options) for n, e in enumerate(result["pages"])
        ]
        return tables_as_csv(result, numbers)

    def evaluate(self, model: LoadedArchive, folder: Path, progress: Progress) -> Evaluation:
        return evaluate(model, folder, progress)

    def agreement(self, a: Any, b: Any) -> float:
        if a["text"] == b["text"]:  # even if neither has a word
            return 1
        return word_f1([count_words(a["text"], b["text"])]).value or 0.0

    def score(
        self, folder: Path, labels: list[str], results: Mapping[Path, Any]
    ) -> dict[str, Interval]:
        if not any(folder.rglob("*.[tT][xX][tT]")):
            return {}
        truths = {
            path: text for path, text in read_transcripts(folder)[0].items() if path in results
        }
        counts = [
            count_words((results[path] or {"text": ""})["text"], truths[path]) for path in truths
        ]
        return {"word F1": word_f1(counts)} if counts else {}


TASK = Ocr()
