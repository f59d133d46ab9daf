"""The base class for handlers that read a file page by page."""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from PIL.Image import Image
from pydantic import Field, WithJsonSchema

from servekit.runtime.allocator import release_freed_memory
from servekit.runtime.clock import Clock
from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.handlers.base import Handler, Job
from servekit.runtime.handlers.options import BaseOptions
from servekit.runtime.handlers.page_queue import MOST_OPEN, PageQueue, Reading
from servekit.runtime.handlers.spare_cores import Helpers
from servekit.runtime.media.documents import Document, PageRanges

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

    def _answer(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        opened = [attempt(self.__open, job, clock, len(jobs) > MOST_OPEN) for job in jobs]
        readings = [each for each in opened if isinstance(each, Reading)]
        queue = PageQueue(readings)
        helpers = Helpers(
            lambda: queue.read_next(partial(self.__read, clock.for_another_thread())),
            self.networks.values(),
        )
        sizes = (each.document.pixels(index) for each in readings for index in each.unread)
        takes_help = self.has_independent_pages and max(sizes, default=0) < _HUGE_PAGE_PIXELS
        while queue:
            helpers.start(len(queue) - 1 if takes_help else 0)
            queue.read_next(partial(self.__read, clock))
        with clock.stage("handler"):
            helpers.join()
            return [attempt(self.__finish, e) if isinstance(e, Reading) else e for e in opened]

    def __open(self, job: Job, clock: Clock, is_one_of_many: bool) -> Reading:
        clock.check()
        with clock.stage("decode"):
            document = Document(job.data, self._record.limits, clock)
            if is_one_of_many:
                document.close()
            pages = document.select(getattr(job.options, "pages", None))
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
