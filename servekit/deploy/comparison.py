"""Sending the same files to the live version and a new one, and comparing their answers."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.input_files import DOCUMENT_SUFFIXES, image_files
from servekit.common.samples import sample
from servekit.deploy.agreement import Agreement, Pair
from servekit.server.client import Client, Refused
from servekit.tasks.base import Task
from servekit.tasks.registry import ANY_JSON, task_of

_MOST_FILES = 200

Inputs = Mapping[Path, Callable[[], bytes]]  # reads each file when it is needed


@dataclass
class _Side:
    archive: Archive
    results: dict[Path, Any] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)

    def ask(self, client: Client, path: Path, data: bytes) -> None:
        is_busy = retry_if_exception(lambda error: isinstance(error, Refused) and error.is_overload)
        with_retries = Retrying(
            retry=is_busy, wait=wait_fixed(1), stop=stop_after_attempt(10), reraise=True
        )
        model, began = f"{self.archive.name}/{self.archive.version}", time.monotonic()
        try:
            self.results[path] = with_retries(client.predict, model, data)
            self.seconds.append(time.monotonic() - began)
        except Refused as error:
            self.errors[path] = str(error)


def choose_files(folder: Path) -> list[Path]:
    files = image_files(folder, DOCUMENT_SUFFIXES)
    return sorted(random.Random(0).sample(files, min(len(files), _MOST_FILES)))


def default_inputs(new: Archive, live: Archive, example: bytes | None) -> Inputs:
    """The example, and the task's samples. Nothing is known to suit a foreign archive."""
    inputs = {Path("the example"): lambda: example} if example else {}
    record = new.record or live.record
    if record is None or any(each.signature for each in record.networks.values()):
        return inputs
    names = [name for name in task_of(record).samples if sample(name) != example]
    return inputs | {Path(name): partial(sample, name) for name in names}


class Comparison:
    def __init__(self, client: Client, live: Archive, new: Archive, inputs: Inputs) -> None:
        self._live, self._new = sides = _Side(live), _Side(new)
        for number, (path, read) in enumerate(inputs.items()):
            data = read()
            for side in sides[:: 1 if number % 2 else -1]:
                side.ask(client, path, data)
        self.task = self._find_task()
        pairs = [
            Pair(str(path), result, self._new.results.get(path), self._new.errors.get(path))
            for path, result in self._live.results.items()
        ]
        self.agreement = Agreement(self.task, pairs)

    def lines(self) -> Iterator[str]:
        if self._live.errors:
            path, error = next(iter(self._live.errors.items()))
            count = len(self._live.errors)
            yield f"  left out    {count:,} that the live version fails on, as {path}: {error}"
        if self._live.results:
            yield from self.agreement.lines()
        if self._live.seconds and self._new.seconds:
            live, new = (1000 * median(side.seconds) for side in (self._live, self._new))
            yield f"  latency     live {live:,.1f} ms, new {new:,.1f} ms (medians)"

    def accuracies(self, folder: Path) -> Iterator[str]:
        """Class numbers in the folder are taken to be the live version's, whose labels are known
        to work. A file that a version failed on counts as wrong."""
        labels = self._live.archive.labels() or self._new.archive.labels()
        paths = [*self._live.results, *self._live.errors]
        for name, side in (("live", self._live), ("new", self._new)):
            results = {path: side.results.get(path) for path in paths}
            valid = {path: e if self.task.is_valid(e) else None for path, e in results.items()}
            try:
                scores = self.task.score(folder, labels, valid)
            except UserError as error:
                yield f"  no accuracy, as the labels can't be used: {error}"
                return
            for metric, score in scores.items():
                yield f"  {name:<11} {metric} {score.describe('.1%')}"

    def _find_task(self) -> Task:
        first = next(iter(self._live.results.values()), None)
        task = task_of(self._live.archive.record, first).compared_with(self._new.archive.record)
        return task if task.is_valid(first) else ANY_JSON
