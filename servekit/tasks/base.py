"""What every task can do with a result. A result is one file's reply, parsed from JSON."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from json import dumps
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from PIL.Image import Image

from servekit.common.errors import UserError
from servekit.common.input_files import VISUAL_SUFFIXES
from servekit.common.intervals import Interval
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.samples import PHOTO_FILES
from servekit.runtime.errors import RequestError
from servekit.runtime.handlers.base import Handler
from servekit.runtime.record import Limits, Record
from servekit.runtime.steps.conditions import findings_in
from servekit.runtime.types import NDArray
from servekit.tasks.score_shifts import TOLERANCE, Shift, shifts

Progress: TypeAlias = Callable[[list[Any]], Iterable[Any]]  # wraps a list in a progress bar


@dataclass
class Evaluation:
    count: int  # of files
    scores: dict[str, Interval]  # by metric
    number_format: str  # in which to print them, such as ".1%"
    failures: dict[Path, str] = field(default_factory=dict)  # these files counted as wrong
    warnings: list[str] = field(default_factory=list)
    table: list[tuple[str, ...]] = field(default_factory=list)  # a header, and a row for each label


class Finding(NamedTuple):
    """Whether a lower precision is good enough."""

    passed: bool
    rule: str  # what it had to reach
    text: str  # what it reached


class Task:
    """Subclass this in a folder of servekit/tasks/. By itself it is the task of any JSON."""

    name = "json"
    suffixes = VISUAL_SUFFIXES  # of the files that a load test takes from a folder
    samples: tuple[str, ...] = PHOTO_FILES  # what a load test sends when it is given no folder
    agreement_means = "the share of replies that are equal, with numbers within 1%"
    usual_agreement = 0.9  # `deploy` warns below this
    score_tolerance = TOLERANCE  # two scores that lie further apart disagree
    min_score = 0.0  # below which the model's results leave a label out
    default_top_k: int | None = None  # of the task's built-in handler, if it cuts a ranking
    top_ks: tuple[object, ...] = ()  # the lengths to which the compared versions cut a ranking
    # The full name of its Exporter's class, which only a build imports. None for the usual one.
    exporter: str | None = None
    has_gate = False  # whether `judge` is written
    has_vectors = False  # whether `vector` is
    scoring_options: Mapping[str, object] = {}  # with which a result holds all that a metric needs

    def of(self, record: Record) -> "Task":
        """The task for one archive, which may know more than the results show."""
        own, least = copy(self), record.options.get("min_score")
        own.min_score = least if isinstance(least, int | float) else self.min_score
        return own.compared_with(record)

    def compared_with(self, record: Record | None) -> "Task":
        """A copy of the task that also knows the top_k of the archive with this record."""
        own = copy(self)
        own.top_ks += (record.options.get("top_k", self.default_top_k),) if record else ()
        return own

    @property
    def thresholds(self) -> set[float]:
        """The scores at which the model, or a usual client of it, decides something."""
        return {0.5, 0.9, self.min_score} - {0}

    def check(self, result: Any) -> bool:
        """Whether a result has this task's shape. A LookupError or TypeError counts as False."""
        return True

    def is_valid(self, result: Any) -> bool:
        try:
            return self.check(result)
        except (LookupError, TypeError):
            return False

    def recognises(self, result: Any) -> bool:
        """Whether a result shows that a model which declares no task has this one."""
        return False

    def describe(self, result: Any) -> list[str]:
        """The lines that `predict` prints."""
        return dumps(result, indent=2, ensure_ascii=False).splitlines()

    def draw(
        self, data: bytes, result: Any, options: Mapping[str, object], limits: Limits
    ) -> Iterator[tuple[str, Image]]:
        """The pictures for `predict --draw`, each with a suffix for its file's name, or ""."""
        raise UserError("--draw needs a reply with boxes, as ocr's, and this model's has none.")

    def tables(self, result: Any, options: Mapping[str, object]) -> Iterator[tuple[str, bytes]]:
        """The files for `predict --csv`, each with the end of its name."""
        raise UserError("--csv needs a reply with tables, as ocr's, and this model's has none.")

    def evaluate(self, model: LoadedArchive, folder: Path, progress: Progress) -> Evaluation:
        """Score the model on a labelled folder, for `evaluate`."""
        raise UserError(
            f"{model.record.name} can't be scored: its task, {self.name}, has no metric."
        )

    def agreement(self, a: Any, b: Any) -> float:
        """How far two results for the same file agree, from 0 to 1."""
        return float(_is_alike(a, b))

    def shifts(self, a: Any, b: Any) -> list[Shift]:
        """Each label's best score in two results for the same file."""
        live, new = (
            {each.label: each.score for each in sorted(findings_in(e) or (), key=lambda f: f.score)}
            for e in (a, b)
        )
        return shifts(live, new, self.min_score, self.top_ks)

    def flags(self, result: Any) -> list[str]:
        return []

    def score(
        self, folder: Path, labels: list[str], results: Mapping[Path, Any]
    ) -> dict[str, Interval]:
        """Score served results by the folder's labels, if it has any. None is a failed file."""
        return {}

    def vector(self, result: Any) -> NDArray:
        """A result's numbers, for a vector index."""
        raise UserError(f"The task {self.name} gives no vectors.")

    def judge(
        self,
        folder: Path,
        labels: list[str],
        reference: dict[Path, Any],
        faster: dict[Path, Any],
        precision: str,
    ) -> Finding:
        """Compare a lower precision's results with fp32's, for files that may be labelled."""
        raise UserError(f"The task {self.name} has no gate for a lower precision.")

    def options_to_score(self, handler: Handler) -> dict[str, object]:
        """A user's copy of the handler may lack some of the options."""
        known = handler.Options.model_fields
        return {name: value for name, value in self.scoring_options.items() if name in known}


def _is_alike(a: Any, b: Any) -> bool:
    """Two engines round differently, and a v2 reply names its version."""
    if isinstance(a, dict) and isinstance(b, dict):
        keys = a.keys() - {"model_version"}
        return a.keys() == b.keys() and all(_is_alike(a[key], b[key]) for key in keys)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_alike, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=0.01, abs_tol=1e-4)
    return bool(a == b)


def answer_all(
    model: LoadedArchive,
    paths: Sequence[Path],
    progress: Progress,
    options: Mapping[str, object] | None = None,
) -> tuple[dict[Path, Any], dict[Path, str]]:
    """The files' results, and the errors of those that have none."""
    results, failures = {}, {}
    for path in progress(list(paths)):
        (result,) = model.answer([path.read_bytes()], **options or {})
        if isinstance(result, RequestError):
            failures[path] = str(result)
        else:
            results[path] = result
    return results, failures
