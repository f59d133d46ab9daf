"""Reading one document on all of a pool's workers. Its pages are saved as they are read, so that
an interrupted job resumes in the middle of it."""

import json
import shutil
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from servekit.common.answering import Answer, ModelCrashed
from servekit.common.digests import digest, digest_path
from servekit.offline.batch.output import Origin
from servekit.offline.pool import Pool
from servekit.runtime.clock import Clock
from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.handlers.document import DocumentHandler
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.media.documents import Document, is_pdf
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.protocols.replies import ReplyEncoder

_FORMAT = 1  # of the saved pages: a JSON line of [index, result] for each
_MOST_PAGES_AT_ONCE = 8
_TIFF = (b"II", b"MM")


@dataclass(frozen=True)
class _OnDocument(ABC):
    """A step that a pool's worker takes on one document."""

    path: Path
    options: Mapping[str, object]
    encoder: ReplyEncoder = field(default_factory=ReplyEncoder, kw_only=True)

    def run(self, pipeline: Pipeline) -> Iterator[list[Answer]]:
        results = attempt(self._open_and_run, pipeline)
        outcomes = [results] if isinstance(results, RequestError) else results
        yield [Answer.of(self.encoder.encode([each])) for each in outcomes]

    def _open_and_run(self, pipeline: Pipeline) -> list[Any]:
        handler, record = pipeline.handler, pipeline.record
        assert isinstance(handler, DocumentHandler)
        options = parse_options(handler.Options, record.options | dict(self.options))
        source = self.path if is_pdf(start_of(self.path)) else self.path.read_bytes()
        limits = record.limits.model_copy(update={"pages": sys.maxsize - 1})
        with closing(Document(source, limits, Clock())) as document:
            return self._run(handler, document, options)

    @abstractmethod
    def _run(self, handler: DocumentHandler, document: Document, options: Any) -> list[Any]:
        """Return the step's results."""


class _ListPages(_OnDocument):
    def _run(self, handler: DocumentHandler, document: Document, options: Any) -> list[Any]:
        return [document.select(getattr(options, "pages", None))]


@dataclass(frozen=True)
class _ReadPages(_OnDocument):
    indexes: Sequence[int]

    def _run(self, handler: DocumentHandler, document: Document, options: Any) -> list[Any]:
        results = []
        for index in self.indexes:
            result = attempt(handler._read_by_index, document, index, options, Clock())
            if isinstance(result, RequestError):
                raise _on_page(index, result)
            results.append(result)
        return results


@dataclass(frozen=True)
class _Combine(_OnDocument):
    saved: Path

    def _run(self, handler: DocumentHandler, document: Document, options: Any) -> list[Any]:
        pages = dict(sorted(dict(_saved_pages(self.saved)).items()))
        return [handler.combine_document(document, pages, options)]


class LongDocuments:
    def __init__(self, pool: Pool, out: Path, origin: Origin) -> None:
        self._pool, self._origin = pool, origin
        self._folder = out.with_name(f"{out.name}.pages")
        self._threads = ThreadPoolExecutor(pool.size)  # takes the documents in turn
        self._lock = threading.Lock()

    def answer(
        self, name: str, path: Path, encoder: ReplyEncoder, advance: Callable[[float], None]
    ) -> Answer | None:
        """Returns None for a file that should be read whole, as the server would read it.
        `advance` gets each share of the document that is done."""
        start, limits = start_of(path), self._pool.record.limits
        is_large = path.stat().st_size > limits.request_mib * 2**20
        if not (is_pdf(start) or (start.startswith(_TIFF) and not is_large)):
            return None
        listed = self._pool.run(_ListPages(path, self._origin.options))[0]
        if listed.is_error:
            return listed
        indexes = json.loads(listed.json)
        most = 1 if self._pool.has_independent_pages else limits.pages
        if len(indexes) <= most and not is_large:
            return None

        key = digest([self._origin.model_dump(), name, digest_path(path)])
        saved = self._folder / f"{key[:24]}.format-{_FORMAT}.jsonl"
        answer = self._read_pages(path, indexes, saved, advance)
        if answer is None:
            step = _Combine(path, self._origin.options, saved, encoder=encoder)
            (answer,) = self._pool.run(step, timeouts=1 + len(indexes) // limits.pages)
        saved.unlink()
        return answer

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def remove_saved_pages(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read_pages(
        self, path: Path, indexes: Sequence[int], saved: Path, advance: Callable[[float], None]
    ) -> Answer | None:
        """Add the missing pages to the file `saved`. Returns the first error, if any."""
        self._folder.mkdir(exist_ok=True)
        errors: list[Answer] = []

        def read(chunk: Sequence[int]) -> None:
            answers = [] if errors else self._answers(partial(_ReadPages, path), chunk)
            errors.extend(each for each in answers if each.is_error)
            if not errors:
                with self._lock, saved.open("ab") as file:
                    pairs = zip(chunk, answers, strict=True)
                    # Each line starts with its line end, in case the last one was cut short.
                    file.writelines(b"\n[%d,%b]" % (index, each.json) for index, each in pairs)
                advance(len(chunk) / len(indexes))

        saved.touch()
        left = sorted(set(indexes) - {index for index, _ in _saved_pages(saved)})
        list(self._threads.map(read, _chunks(left, self._pool.size)))
        return next(iter(errors), None)

    def _answers(self, step: Callable[..., _ReadPages], chunk: Sequence[int]) -> list[Answer]:
        """After a crash each page is retried alone, so that the error names the cause."""
        with suppress(ModelCrashed):
            return self._pool.run(step(self._origin.options, chunk))
        answers = []
        for index in chunk:
            try:
                answers += self._pool.run(step(self._origin.options, [index]))
            except ModelCrashed as error:
                return [Answer.failure(_on_page(index, error))]
        return answers


def _chunks(indexes: Sequence[int], workers: int) -> Iterator[Sequence[int]]:
    """Chunks shrink towards the end, so that the workers finish together."""
    start = 0
    while left := len(indexes) - start:
        size = max(1, min(_MOST_PAGES_AT_ONCE, left // (2 * workers)))
        yield indexes[start : start + size]
        start += size


def _saved_pages(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # empty, or cut short
                index, result = json.loads(line)
                yield index, result


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def _on_page(index: int, error: RequestError) -> RequestError:
    error.args = (f"Page {index + 1}: {error}",)
    return error
