"""Reads a batch of a job's inputs, and has the pool answer them."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from servekit.common.answering import Answer, Item, ModelCrashed
from servekit.offline.batch.long_documents import LongDocuments
from servekit.offline.batch.source import Source, StoreFailed
from servekit.offline.documents import SavingEncoder
from servekit.offline.pool import Pool
from servekit.runtime.errors import RequestError
from servekit.runtime.protocols.replies import ReplyEncoder

Outcomes = list[tuple[str, Answer | StoreFailed]]


@dataclass
class Reader:
    pool: Pool
    options: Mapping[str, object]
    documents: Mapping[str, Path]  # where to save each input's file, by the input's name
    long_documents: LongDocuments
    advance: Callable[[float], None]  # by a number of inputs

    def answer(self, sources: Sequence[Source]) -> Outcomes:
        outcomes: Outcomes = []
        items: dict[str, Item] = {}
        for source in sources:
            try:
                read = self._read(source)
            except RequestError as error:
                read = Answer.failure(error)
            except StoreFailed as error:
                outcomes.append((source.name, error))
                continue
            if isinstance(read, Item):
                items[source.name] = read
            else:
                outcomes.append((source.name, read))
        return [*outcomes, *zip(items, self._answers(list(items.values())), strict=True)]

    def _read(self, source: Source) -> Item | Answer:
        """A long document is answered here, a few pages at a time."""
        target, limits = self.documents.get(source.name), self.pool.record.limits
        encoder = SavingEncoder(target) if target else ReplyEncoder()
        if not self.pool.reads_documents:
            return Item(source.read(limits), self.options, encoder=encoder)
        shares: list[float] = []

        def advance(share: float) -> None:
            shares.append(share)
            self.advance(share)

        with tempfile.TemporaryDirectory(dir=self.pool.folder) as folder:
            local = source.local_copy(Path(folder), limits)
            try:
                answer = self.long_documents.answer(source.name, Path(local.path), encoder, advance)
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
