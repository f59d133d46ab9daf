"""Which of a job's inputs have a line that still holds.

An input is known by its location and by a stamp, which changes with its content. FILE.inputs has
both for each line of the output.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from servekit.offline.batch.output import Output, beside
from servekit.offline.batch.source import Source, location_of
from servekit.offline.documents import Savers
from servekit.offline.ledger import append_entries, read_entries

SKIPPED = "Skipped"  # the error type in the line of a file that is no input
_THREADS = 16  # that ask a store about its files


class Stamped(NamedTuple):
    source: str
    location: str
    stamp: str

    @classmethod
    def of(cls, source: Source, stamp: str) -> "Stamped":
        return cls(source.name, source.location, stamp)


class Resumption:
    def __init__(self, output: Output, savers: Savers | None) -> None:
        self._output, self._savers = output, savers
        self._ledger = beside(output.path, "inputs")
        self._known = {
            each["source"]: Stamped(each["source"], each["location"], each["stamp"])
            for each in read_entries(self._ledger)
            if each["source"] in output.lines
        }
        self._names = {self._location(name): name for name in output.lines}

    def named(self, source: Source) -> Source:
        """The source under the name of its line. If a file in another folder has a line with its
        relative path, it goes by its absolute path."""
        fallback = source.location if source.name in self._output.lines else source.name
        return source._replace(name=self._names.get(source.location, fallback))

    def record(self, inputs: Iterable[Stamped]) -> None:
        """Call this before the inputs' lines are written."""
        append_entries(self._ledger, (each._asdict() for each in inputs))

    def remove_stale_lines(self, sources: Sequence[Source]) -> int:
        done = [each for each in sources if each.name in self._output.lines]
        with ThreadPoolExecutor(_THREADS) as pool:
            asked = {n.name: pool.submit(n.stamp) for n in done if n.place and not n.tag}
            stamps = {
                n.name: asked[n.name].result() if n.name in asked else n.stamp() for n in done
            }
        stale = {each.name for each in done if self._is_stale(each, stamps[each.name])}
        self._output.remove(stale)
        unknown = (each for each in done if each.name not in self._known and each.name not in stale)
        self.record(Stamped.of(each, stamps[each.name]) for each in unknown)
        return len(stale)

    def _location(self, name: str) -> str:
        return self._known[name].location if name in self._known else location_of(name)

    def _is_stale(self, source: Source, stamp: str) -> bool:
        line, known = self._output.lines[source.name], self._known.get(source.name)
        if line.error == SKIPPED:
            return True
        if not stamp:  # the input is gone, and its line is all that is left
            return False
        if self._savers and line.document and not self._has_document(source, Path(line.document)):
            return True
        if known:
            return known.stamp != stamp
        # With no FILE.inputs, only the output's own time tells of a change.
        written = self._output.earlier_mtime_ns
        return not source.place and Path(source.path).stat().st_mtime_ns > written

    def _has_document(self, source: Source, path: Path) -> bool:
        assert self._savers
        saver = self._savers.of(source.location)
        return saver.has_written(path) if saver.written else path.is_file()
