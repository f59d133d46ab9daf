"""Reads a batch of a job's inputs, and has the pool answer them."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from servekit.common.answering import Answer, Item, ModelCrashed
from servekit.common.input_files import VIDEO_SUFFIXES
from servekit.offline.batch.long_documents import LongDocuments, start_of
from servekit.offline.batch.resuming import Stamped
from servekit.offline.batch.source import Source, StoreFailed
from servekit.offline.documents import SavingEncoder
from servekit.offline.pool import Pool
from servekit.runtime.errors import RequestError
from servekit.runtime.media.video import is_video
from servekit.runtime.protocols.replies import ReplyEncoder

Outcomes = list[tuple[Stamped, Answer | StoreFailed]]


@dataclass
class Reader:
    pool: Pool
    options: Mapping[str, object]
    documents: Mapping[str, SavingEncoder]  # for each input's own file, by the input's location
    long_documents: LongDocuments
    advance: Callable[[float], None]  # by a number of inputs

    def answer(self, sources: Sequence[Source]) -> Outcomes:
        outcomes: Outcomes = []
        items: dict[Stamped, Item] = {}
        for source in sources:
            stamped = Stamped.of(source, source.stamp())  # first, so that no later change is missed
            try:
                read = self._read(source)
            except RequestError as error:
                read = Answer.failure(error)
            except StoreFailed as error:
                outcomes.append((stamped, error))
                continue
            if isinstance(read, Item):
                items[stamped] = read
            else:
                outcomes.append((stamped, read))
        return [*outcomes, *zip(items, self._answers(list(items.values())), strict=True)]

    def _read(self, source: Source) -> Item | Answer:
        """A video or a long document is answered here, from its file."""
        limits, encoder = (
            self.pool.record.limits,
            self.documents.get(source.location, ReplyEncoder()),
        )
        if not (self.pool.reads_documents or Path(source.key).suffix.lower() in VIDEO_SUFFIXES):
            return Item(source.read(limits), self.options, encoder=encoder)
        shares: list[float] = []

        def advance(share: float) -> None:
            shares.append(share)
            self.advance(share)

        with tempfile.TemporaryDirectory(dir=self.pool.folder) as folder:
            local = source.local_copy(Path(folder), limits)
            if is_video(start_of(path := Path(local.path))):
                return next(self._answers([Item(b"", self.options, encoder=encoder, video=path)]))
            if not self.pool.reads_documents:
                return Item(local.read(limits), self.options, encoder=encoder)
            try:
                answer = self.long_documents.answer(source.name, path, encoder, advance)
            finally:
                self.advance(-sum(shares))  # the job counts each finished input whole
            return answer or Item(local.read(limits), self.options, encoder=encoder)

    def _answers(self, items: list[Item], may_retry: bool = True) -> Iterator[Answer]:
        """After a crash each item is retried alone, so only the cause fails."""
        try:
            yield from self.pool.answer(items) if items else ()
        except ModelCrashed as error:
            for item in items:
                yield from self._answers([item], False) if may_retry else [Answer.failure(error)]
