"""Embeddings: one vector for each image."""

import base64
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from servekit.common.errors import UserError
from servekit.common.intervals import Interval, proportion
from servekit.common.loaded_archive import LoadedArchive
from servekit.runtime.types import NDArray
from servekit.tasks.base import Evaluation, Finding, Progress, Task, answer_all
from servekit.tasks.datasets.labelled_images import Example, read_dataset

_RECALLS = (1, 10)
_NEIGHBOURS = 10
_MIN_OVERLAP = 0.9
_MIN_COSINE = 0.98  # since an index may hold vectors of both precisions
_ROWS_AT_ONCE = 512


class Embedding(Task):
    name = "embedder"
    exporter = "servekit.tasks.embedder.export.EmbedderExporter"
    agreement_means = "the mean cosine"
    usual_agreement = _MIN_COSINE
    has_gate = has_vectors = True

    def check(self, result: Any) -> bool:
        try:
            vector = vector_of(result)
        except ValueError:
            return False
        return vector.ndim == 1 and bool(vector.size) and bool(np.isfinite(vector).all())

    def recognises(self, result: Any) -> bool:
        return self.is_valid(result)

    def describe(self, result: Any) -> list[str]:
        vector = vector_of(result)
        start = ", ".join(f"{each:.4f}" for each in vector[:6])
        return [f"{len(vector):,} numbers, of length {np.linalg.norm(vector):.3f}: {start}, ..."]

    def evaluate(self, model: LoadedArchive, folder: Path, progress: Progress) -> Evaluation:
        """Each image is a query among all the others."""
        warnings: list[str] = []
        examples = read_dataset(folder, None, warnings.append)
        if len({each.classes for each in examples}) < 2:
            raise UserError(
                f"The images in {folder} need at least two classes. Put each in a subfolder named "
                "for its class, or list them in labels.tsv."
            )
        results, failures = answer_all(model, [each.path for each in examples], progress)
        sizes = Counter(each.classes for each in examples)
        if not (scores := _recalls(examples, results)):
            raise UserError(f"No class in {folder} has two images that can be read. Add some.")
        if lonely := sum(size == 1 for size in sizes.values()):
            warnings.append(f"Images that are alone in their class are not queries: {lonely:,}.")
        return Evaluation(len(examples), scores, ".1%", failures, warnings)

    def score(
        self, folder: Path, labels: list[str], results: Mapping[Path, Any]
    ) -> dict[str, Interval]:
        examples = [e for e in read_dataset(folder, None) if e.classes and e.path in results]
        return _recalls(examples, {path: each for path, each in results.items() if each})

    def agreement(self, a: Any, b: Any) -> float:
        """The cosine, or 0 for vectors of different lengths."""
        if len(vector_of(a)) != len(vector_of(b)):
            return 0.0
        one, two = unit_vectors([a, b])
        return float(np.clip(one @ two, 0, 1))

    def vector(self, result: Any) -> NDArray:
        return vector_of(result)

    def judge(
        self,
        folder: Path,
        labels: list[str],
        reference: dict[Path, Any],
        faster: dict[Path, Any],
        precision: str,
    ) -> Finding:
        ours, theirs = (unit_vectors([each[p] for p in reference]) for each in (faster, reference))
        count = min(_NEIGHBOURS, len(reference) // 4)
        pairs = zip(neighbours(ours, count), neighbours(theirs, count), strict=True)
        overlap = np.mean([len(set(a) & set(b)) / count for a, b in pairs])
        cosine = np.mean(np.sum(ours * theirs, axis=1))
        return Finding(
            bool(overlap >= _MIN_OVERLAP and cosine >= _MIN_COSINE),
            f"{_MIN_OVERLAP:.0%} neighbour overlap and a cosine of {_MIN_COSINE}",
            f"on {len(reference)} held-out images, {precision} keeps {overlap:.1%} of fp32's "
            f"{count} nearest neighbours, with a mean cosine of {cosine:.4f}",
        )


TASK = Embedding()


def _recalls(examples: Sequence[Example], results: Mapping[Path, Any]) -> dict[str, Interval]:
    """Empty if no image has another of its class to find."""
    classes = np.array([min(each.classes) for each in examples], int)
    has_match = np.bincount(classes)[classes] > 1
    is_read = np.array([each.path in results for each in examples], bool)
    if not (has_match & is_read).any() or is_read.sum() < 2:
        return {}
    vectors = unit_vectors([results[each.path] for each in examples if each.path in results])
    is_same = classes[is_read][neighbours(vectors, max(_RECALLS))] == classes[is_read][:, None]
    return {
        f"recall@{k}": proportion(int(is_same[:, :k].any(axis=1).sum()), int(has_match.sum()))
        for k in _RECALLS
    }


def vector_of(result: Any) -> NDArray:
    written = result["embedding"]
    if isinstance(written, str):
        return np.frombuffer(base64.b64decode(written, validate=True), "<f4")
    return np.array(written, np.float32)


def unit_vectors(results: Sequence[Any]) -> NDArray:
    vectors = np.stack([vector_of(each) for each in results])
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


def neighbours(vectors: NDArray, count: int) -> NDArray:
    """Each row's nearest other rows by cosine, the nearest first."""

    def blocks() -> Iterator[NDArray]:
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            cosines = vectors[start : start + _ROWS_AT_ONCE] @ vectors.T
            np.fill_diagonal(cosines[:, start:], -math.inf)
            yield np.argsort(-cosines, axis=1)[:, : min(count, len(vectors) - 1)].copy()

    return np.concatenate(list(blocks()))
