"""Running a batch job: files are read ahead of the pool, and answers are written as they come."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from servekit.common.answering import Answer
from servekit.common.errors import UserError
from servekit.common.formats import Format
from servekit.common.loaded_archive import own_record
from servekit.common.project import Project
from servekit.common.terminal import rate_bar, say, warn
from servekit.common.threads import in_daemon_thread
from servekit.offline.batch import parquet
from servekit.offline.batch.long_documents import LongDocuments
from servekit.offline.batch.output import Origin, Output, beside, open_output
from servekit.offline.batch.reader import Outcomes, Reader
from servekit.offline.batch.resuming import SKIPPED, Resumption, Stamped
from servekit.offline.batch.source import Source, StoreFailed, location_of
from servekit.offline.batch.sources import Listing
from servekit.offline.documents import Savers, SavingEncoder, output_stems
from servekit.offline.pool import Pool
from servekit.offline.uploading import model_warnings, takes_files
from servekit.runtime.messages import listed
from servekit.runtime.protocols.replies import to_json
from servekit.server.archives.selection import archive_to_run
from servekit.tasks.registry import task_of

_BATCHES_PER_WORKER = 4  # one runs while the others are read, which is slow on a remote store
_MAX_STORE_FAILURES = 20
_NO_INPUT = "The file has no image or PDF extension. To have it read, give its own path."
_SKIPPED = Answer(to_json({"code": 415, "type": SKIPPED, "message": _NO_INPUT}), is_error=True)

_Answers = Sequence[tuple[Stamped, Answer]]


class Summary(NamedTuple):
    """The totals of a finished job, including the inputs that earlier runs did."""

    results: int
    errors: Counter[str]  # by type
    warnings: list[str]  # one for each file that has any
    skipped: int  # files in a folder that are neither images nor PDFs


def run_batch(
    project: Project,
    model: str,
    inputs: Sequence[str],
    out: Path,
    shard: tuple[int, int],
    options: dict[str, str],
    workers: int | None,
    documents: Path | None = None,
) -> Summary:
    """Answer the inputs of one shard (an index and a count) that `out` does not hold yet.

    `documents` is a folder for each input's own file, in the format that the options name.
    """
    archive = archive_to_run(project, model, warn)
    record = own_record(archive)
    listing = Listing(project, inputs)
    for warning in [*model_warnings(record, options), *listing.warnings]:
        warn(warning)
    origin = Origin(model=archive.name, version=archive.version, options=options)
    paths = {}
    if documents:
        origin.documents = str(documents)
        suffix = Format(options["format"]).suffix
        paths = _document_paths(listing.sources, inputs, documents, suffix)
    journal = parquet.journal_for(out) if out.suffix.lower() == ".parquet" else out
    with open_output(journal, origin) as output:
        savers = Savers(beside(journal, "documents"))
        encoders = {place: SavingEncoder(savers.of(place), path) for place, path in paths.items()}
        resumption = Resumption(output, savers if documents else None)
        sources = [resumption.named(n) for n in listing.sources if n.is_in_shard(*shard)]
        if stale := resumption.remove_stale_lines(sources):
            say(f"{stale:,} inputs or their documents have changed, and are done again")
        own_files = f"{location_of(str(out))}."  # which may lie in a folder of inputs
        others = (n for n in listing.skipped if not f"{n.location}.".startswith(own_files))
        skipped = [resumption.named(each) for each in others if each.is_in_shard(*shard)]
        new = [each for each in skipped if each.name not in output.lines]
        _write(resumption, output, [(Stamped.of(each, ""), _SKIPPED) for each in new])
        left = [source for source in sources if source.name not in output.lines]
        if earlier := len(sources) - len(left):
            say(f"{earlier:,} of {len(sources):,} inputs were done before")
        try:
            if left:
                with Pool(archive, workers) as pool:
                    pool.check_options(options if takes_files(record) else {})
                    began, long = time.monotonic(), LongDocuments(pool, journal, origin)
                    with closing(long), rate_bar(len(sources), earlier, "files") as advance:
                        reader = Reader(pool, options, encoders, long, advance)
                        _answer_all(reader, left, partial(_write, resumption, output))
                    long.remove_saved_pages()
                    seconds = time.monotonic() - began
                say(f"Did {len(left):,} in {seconds:,.1f} s, {len(left) / seconds:,.1f} a second")
        except KeyboardInterrupt:
            raise UserError("Interrupted. Run the same command to resume.") from None
        if journal != out:
            parquet.convert(journal, out, origin, task_of(record))
    errors = Counter(filter(None, (output.lines[source.name].error for source in sources)))
    _warn_of_numbered([(output.lines[n.name].document, paths.get(n.location)) for n in left])
    warnings = list(_first_warnings(sources, output, record.options | options))
    return Summary(len(sources) - errors.total(), errors, warnings, len(skipped))


def _write(resumption: Resumption, output: Output, answers: _Answers) -> None:
    resumption.record(stamped for stamped, _ in answers)
    output.write((stamped.source, answer) for stamped, answer in answers)


def _warn_of_numbered(paths: Sequence[tuple[str | None, Path | None]]) -> None:
    """`paths` has where each input's document was saved, and where it was wanted."""
    if numbered := [saved for saved, wanted in paths if saved and wanted and saved != str(wanted)]:
        warn(f"Documents that got a number, as another file has their name: {listed(numbered)}")


def _first_warnings(
    sources: Sequence[Source], output: Output, options: Mapping[str, object]
) -> Iterator[str]:
    for source in sources:
        *_, first, count = output.lines[source.name]
        if first:
            more = f" (and {count - 1:,} more in this file)" if count > 1 else ""
            yield first.describe(source.name, options) + more


def _answer_all(
    reader: Reader, sources: Sequence[Source], write: Callable[[_Answers], None]
) -> None:
    size, width = reader.pool.record.batch_size, _BATCHES_PER_WORKER * reader.pool.size
    waiting = (sources[start : start + size] for start in range(0, len(sources), size))
    running: set[Future[Outcomes]] = set()
    failures: list[StoreFailed] = []
    while True:
        room = width - len(running) if len(failures) < _MAX_STORE_FAILURES else 0
        for batch in islice(waiting, room):
            running.add(in_daemon_thread(partial(reader.answer, batch)))  # a read may hang
        if not running:
            break
        finished, running = wait(running, return_when=FIRST_COMPLETED)
        for outcomes in (each.result() for each in finished):
            answers = [(name, each) for name, each in outcomes if isinstance(each, Answer)]
            failures += [each for _, each in outcomes if isinstance(each, StoreFailed)]
            write(answers)
            reader.advance(len(answers))
    if failures:
        raise UserError(f"{failures[0]} Run the same command again to do the inputs that are left.")


def _document_paths(
    sources: Sequence[Source], inputs: Sequence[str], folder: Path, suffix: str
) -> dict[str, Path]:
    """Names depend on all the inputs, so that shards can share the folder."""
    place, local = folder.resolve(), [Path(each.path) for each in sources if not each.place]
    is_inside = any(place.is_relative_to(Path(each).expanduser().resolve()) for each in inputs)
    if is_inside or any(each.resolve().is_relative_to(place) for each in local):
        raise UserError(
            f"--documents {folder} is among the inputs, so a document could replace one or be "
            "read as one. Give a folder of its own."
        )
    stems = output_stems({each.name: each.key for each in sources})
    return {each.location: folder / f"{stems[each.name]}{suffix}" for each in sources}
