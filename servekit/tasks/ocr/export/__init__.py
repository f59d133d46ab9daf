"""The lower precisions of OCR's networks. Each must keep fp32's word F1, and its numbers."""

import io
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from servekit.packaging.export.exporter import Exporter
from servekit.packaging.export.gates import Trials
from servekit.packaging.export.openvino_graphs import save_graph
from servekit.packaging.export.recorder import Call, Recorder
from servekit.packaging.export.variants import (
    NO_BF16,
    OPENVINO_BF16,
    OPENVINO_FP32,
    OPENVINO_INT8,
    time_in_turns,
)
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.runtime.engines import Engine, has_bf16, open_engine
from servekit.runtime.record import NetworkRecord, Variant
from servekit.runtime.types import NDArray
from servekit.tasks.base import Finding
from servekit.tasks.ocr.export.int8_graph import to_int8
from servekit.tasks.ocr.export.number_pages import number_pages, readings_in
from servekit.tasks.ocr.export.text_pages import FONTS, stroke_pages, text_pages
from servekit.tasks.ocr.transcripts import read_transcripts
from servekit.tasks.ocr.word_f1 import count_words, word_f1

_MIN_SHARE = 0.99  # of fp32's word F1
_TEXT_PAGES, _NUMBER_PAGES, _MARKED_PAGES = 16, 15, 2
_MAX_OWN_PAGES = 100
_LOWER = {"int8": [OPENVINO_INT8], "bf16": [OPENVINO_BF16], "auto": [OPENVINO_INT8, OPENVINO_BF16]}
_HANDICAPS = {OPENVINO_INT8: 1, OPENVINO_BF16: 1.15}  # as bf16 needs a second variant beside it
_WHOLE_REPLY = {"format": "json", "regions": None}  # whatever the YAML's options say


class _Score(NamedTuple):
    word_f1: float
    misread: int


class OcrExporter(Exporter):
    _precisions: "_Precisions | None" = None

    def lower_precisions(
        self, trials: Trials, probe: Call, note: Callable[[str], None]
    ) -> dict[Variant, list[Call]]:
        if not trials.record.varying_shapes:  # another kind of network, beside OCR's own
            return super().lower_precisions(trials, probe, note)
        entries = [replace(trials.entry, name=name) for name in trials.recorder.engines]
        self._precisions = self._precisions or _Precisions(trials.recorder, entries)
        passed = self._precisions.passing(trials.entry, trials.record, trials.folder)
        return {variant: [] for variant in passed}


class _Precisions:
    """Takes a model's networks in turn. Each is judged beside the earlier ones' chosen variants."""

    def __init__(self, recorder: Recorder, entries: list[NetworkEntry]) -> None:
        self._recorder = recorder
        self._entries = entries
        self._chosen: dict[str, Engine] = {}

    def passing(
        self, entry: NetworkEntry, record: NetworkRecord, folder: Path
    ) -> dict[Variant, Engine]:
        """The variants to keep, the fastest last. int8 runs anywhere, so none slower is tried."""
        wanted, is_auto = _LOWER[entry.spec.precision], entry.spec.precision == "auto"
        if OPENVINO_BF16 in wanted and not has_bf16():
            wanted = [each for each in wanted if each != OPENVINO_BF16]
            entry.say(NO_BF16)
        batches = self._calibration_calls[entry.name]
        if OPENVINO_INT8 in wanted:
            entry.say(f"calibrating the {entry.name}'s int8 on {len(batches)} of its inputs")
            save_graph(to_int8(folder / OPENVINO_FP32.file, batches), folder / OPENVINO_INT8.file)
        engines = {each: open_engine(folder, record, each, threads=1) for each in wanted}
        times = time_in_turns(engines, (max(batches, key=lambda each: each.size),))
        passed: dict[Variant, Engine] = {}
        for variant in sorted(times, key=lambda each: times[each] * _HANDICAPS[each]):
            finding = self._judge(entry.name, variant, engines[variant])
            entry.say(finding.text if finding.passed else f"below {finding.rule}, {finding.text}")
            if finding.passed:
                record.measured.setdefault("accuracy", finding.text)
                passed = {variant: engines[variant]} | passed
                self._chosen.setdefault(entry.name, engines[variant])
            elif not is_auto:
                problem = f"{variant.precision} refused, as it is below {finding.rule}"
                raise entry.error("precision", f"{problem}. {finding.text}. Use auto or fp32.")
            if OPENVINO_INT8 in passed:
                break
        return passed

    def _judge(self, name: str, variant: Variant, engine: Engine) -> Finding:
        fp32 = self._fp32_score
        with self._recorder.using(self._chosen | {name: engine}):
            lower = self._score()
        numbers = sum(page.count for page, _ in self._number_pages)
        return Finding(
            lower.word_f1 >= _MIN_SHARE * fp32.word_f1 and lower.misread <= fp32.misread,
            f"{_MIN_SHARE:.0%} of fp32's word F1, with no more numbers misread",
            f"{name} in {variant.precision}: word F1 {lower.word_f1:.3f} against fp32's "
            f"{fp32.word_f1:.3f}, and {lower.misread} of {numbers} numbers misread against "
            f"{fp32.misread}",
        )

    @cached_property
    def _fp32_score(self) -> _Score:
        return self._score()

    def _score(self) -> _Score:
        counts = [count_words(self._read(data)["text"], text) for data, text in self._text_pages]
        errors = (page.misread(readings_in(self._read(data))) for page, data in self._number_pages)
        return _Score(word_f1(counts).value or 0, sum(map(len, errors)))

    def _read(self, data: bytes) -> Any:
        known = self._recorder.handler.Options.model_fields
        reply = self._recorder.reply(data, {k: v for k, v in _WHOLE_REPLY.items() if k in known})
        return {"text": "", "pages": [{"lines": []}]} if reply.error else json.loads(reply.body)

    @cached_property
    def _own_pages(self) -> list[tuple[bytes, str]]:
        """The user's pages, with their transcripts. Every fourth calibrates."""
        folders = {e.existing_path("calibration") for e in self._entries if e.spec.calibration}
        pairs = [pair for each in sorted(folders) for pair in read_transcripts(each)[0].items()]
        return [(path.read_bytes(), text) for path, text in pairs[:_MAX_OWN_PAGES]]

    @cached_property
    def _text_pages(self) -> list[tuple[bytes, str]]:
        own = [page for number, page in enumerate(self._own_pages) if number % 4 != 3]
        return own or [(_png(page.image), page.text) for page in text_pages(_TEXT_PAGES, seed=1)]

    @cached_property
    def _number_pages(self) -> list[tuple[Any, bytes]]:
        marked = number_pages(_MARKED_PAGES, 1, FONTS, has_marks=True)
        return [(e, _png(e.image)) for e in (*number_pages(_NUMBER_PAGES, 1, FONTS), *marked)]

    @cached_property
    def _calibration_calls(self) -> dict[str, list[NDArray]]:
        calls: dict[str, list[NDArray]] = {name: [] for name in self._recorder.engines}
        for data in [*map(_png, _calibration_pages()), *(d for d, _ in self._own_pages[3::4])]:
            self._read(data)
            for name, engine in self._recorder.engines.items():
                calls[name] += [row[None] for (batch, *_), _ in engine.calls for row in batch]
        return calls


def _calibration_pages() -> Iterator[Image]:
    yield from (page.image for page in text_pages(12, seed=0))
    yield from (page.image for page in number_pages(3, 0, FONTS))
    yield from stroke_pages(2)


def _png(image: Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
