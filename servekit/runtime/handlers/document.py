"""The base class for handlers that read a file page by page."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from PIL.Image import Image
from pydantic import Field, WithJsonSchema

from servekit.runtime import memory
from servekit.runtime.allocator import release_freed_memory
from servekit.runtime.clock import Clock
from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.frames.merging import Frame, new_lines
from servekit.runtime.handlers.base import Handler, Job
from servekit.runtime.handlers.options import BaseOptions
from servekit.runtime.handlers.page_queue import MOST_OPEN, PageQueue, Reading
from servekit.runtime.handlers.spare_cores import Helpers, most_helpers
from servekit.runtime.media.documents import Document, FramePages, PageRanges, is_pdf
from servekit.runtime.media.pdf import RENDERER_BYTES
from servekit.runtime.media.pictures import as_file

# Decoding such a page takes up to two copies of it, at four bytes a pixel.
_HUGE_PAGE_PIXELS = 50e6


class DocumentOptions(BaseOptions):
    """Subclass this as a DocumentHandler's `Options`."""

    pages: Annotated[PageRanges | None, WithJsonSchema({"type": "string"})] = Field(
        default=None, description="The pages to read, counted from 1, such as 2, or 1-3,7, or 5-."
    )


class DocumentHandler(Handler):
    """Subclass this, and write `read_page`. docs/handlers.md shows how."""

    if not TYPE_CHECKING:
        Options = DocumentOptions
    _reads_pages = True
    has_independent_pages: ClassVar[bool] = False
    """Set this if pages may be read in several threads, and their results are JSON. A server then
    reads a long file on its idle cores, and `batch` spreads it over its workers."""

    @abstractmethod
    def read_page(self, page: Image, options: Any) -> Any:
        """Return the result for one upright RGB page."""

    def combine(self, pages: list[Any], options: Any) -> Any:
        """Combine the pages' results, in order, into the file's reply, which is sent as JSON."""
        return {"pages": pages}

    def read_document_page(self, document: Document, index: int, options: Any) -> Any:
        """Override this to use more than a page's pixels, such as a PDF's own text."""
        return self.read_page(document.page(index), options)

    def combine_document(self, document: Document, pages: Mapping[int, Any], options: Any) -> Any:
        """Override this if the reply needs the file itself. `pages` has the results by index."""
        return self.combine(list(pages.values()), options)

    def working_bytes(self, width: int, height: int) -> float:
        """The most memory that `read_page` takes beside a page of this size, which the server
        reserves. The default allows for two copies as arrays."""
        return 9 * width * height

    def _answer_frames(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        """A clip's frames are pages."""

        def read(job: Job) -> Any:
            document = Document(as_file(job.picture), self._record.limits, clock, job.picture)
            memory.require(self.__page_bytes(document, [0]))
            return self._read_by_index(document, 0, job.options, clock)

        return [attempt(read, job) for job in jobs]

    def _merge(
        self, frames: Sequence[Frame], options: Any, pictures: Callable[[], Iterator[Image]]
    ) -> Any:
        pages = [e.result | e.place if isinstance(e.result, dict) else e.result for e in frames]
        if self.task == "ocr" and frames[0].seconds is not None:
            for page, text in zip(pages, new_lines([each["text"] for each in pages]), strict=True):
                page["text"] = text
        return self.combine_document(FramePages(pictures, Clock()), dict(enumerate(pages)), options)

    def _answer(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        renderers = min(MOST_OPEN, sum(is_pdf(job.data) for job in jobs))
        with memory.holding(renderers * RENDERER_BYTES):
            return self.__read_all(jobs, clock)

    def __read_all(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        opened = [attempt(self.__open, job, clock, len(jobs) > MOST_OPEN) for job in jobs]
        # A request that must wait for memory is sent again whole.
        pairs = list(zip(jobs, opened, strict=True))
        deferred = {job.request: e for job, e in pairs if isinstance(e, memory.NeedsMemory)}
        opened = [deferred.get(job.request, each) for job, each in pairs]
        readings = [each for each in opened if isinstance(each, Reading)]
        queue = PageQueue(readings)
        helpers = Helpers(
            lambda: queue.read_next(partial(self.__read, clock.for_another_thread())),
            self.networks.values(),
        )
        page_bytes = max((self.__page_bytes(e.document, e.unread) for e in readings), default=1)
        sizes = (each.document.pixels(index) for each in readings for index in each.unread)
        takes_help = self.has_independent_pages and max(sizes, default=0) < _HUGE_PAGE_PIXELS
        each_helper = page_bytes + self._helper_bytes
        affordable = int(min(helpers.most, max(0, memory.spare() - page_bytes) / each_helper))
        affordable *= takes_help
        with memory.holding(affordable * each_helper):
            while queue:
                helpers.start(min(len(queue) - 1, affordable))
                queue.read_next(partial(self.__read, clock))
            with clock.stage("handler"):
                helpers.join()
        with clock.stage("handler"):
            return [attempt(self.__finish, e) if isinstance(e, Reading) else e for e in opened]

    @cached_property
    def _helper_bytes(self) -> int:
        """A helper has engines of its own, so it takes about as much as a new worker holds."""
        return memory.anonymous_bytes() if self.networks else 0

    def __page_bytes(self, document: Document, indexes: Iterable[int]) -> float:
        footprints = map(document.footprint, indexes)
        return max(
            (each.with_work(self.working_bytes(*each.size)) for each in footprints), default=1
        )

    def __open(self, job: Job, clock: Clock, is_one_of_many: bool) -> Reading:
        clock.check()
        memory.require(0)  # for a PDF's renderer
        with clock.stage("decode"):
            document = Document(
                job.data or as_file(job.picture), self._record.limits, clock, job.picture
            )
            if is_one_of_many:
                document.close()
            pages = document.select(getattr(job.options, "pages", None))
        helpers = min(len(pages) - 1, most_helpers()) if self.has_independent_pages else 0
        page_bytes = self.__page_bytes(document, pages)
        memory.require(page_bytes, wanted=page_bytes + helpers * (page_bytes + self._helper_bytes))
        return Reading(job, document, deque(pages))

    def __read(self, clock: Clock, reading: Reading, index: int) -> Any:
        return self._read_by_index(reading.document, index, reading.job.options, clock)

    def _read_by_index(self, document: Document, index: int, options: Any, clock: Clock) -> Any:
        clock.check()
        if document.pixels(index) > _HUGE_PAGE_PIXELS:
            self._free_memory()
        with clock.stage("handler"), clock.timing_steps():
            return self.read_document_page(document, index, options)

    def __finish(self, reading: Reading) -> Any:
        with closing(reading.document) as document:
            pages = dict(sorted(reading.results.items()))
            return reading.error or self.combine_document(document, pages, reading.job.options)

    def _free_memory(self) -> None:
        for network in self.networks.values():
            network._reopen()
        release_freed_memory()
