"""A pool's worker process. Its one argument is the descriptor of its socket to the pool."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from servekit.common.answering import Answer
from servekit.offline.pool import Load, Loaded, LoadFailed, Work
from servekit.runtime.handlers.document import DocumentHandler
from servekit.runtime.loader import read_record
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.torchserve.startup import start_worker


def main(parent: Connection) -> None:
    load: Load = parent.recv()
    try:
        record = read_record(load.folder)
        pipeline = start_worker(
            load.folder, record, load.workers, load.gpu, record.response_timeout
        ).pipeline
    except Exception:
        parent.send(LoadFailed(traceback.format_exc().strip()))
        return
    handler = pipeline.handler
    is_paged = isinstance(handler, DocumentHandler)
    parent.send(Loaded(is_paged, is_paged and getattr(handler, "has_independent_pages", False)))
    while True:
        for reply in _run(parent.recv(), pipeline):
            parent.send(reply)


def _run(work: Work, pipeline: Pipeline) -> Iterator[list[Answer] | OSError | None]:
    try:
        yield from work.run(pipeline)
    except OSError as error:
        yield error


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent has ended
        main(Connection(int(sys.argv[1])))
