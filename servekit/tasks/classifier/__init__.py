"""Classification: a ranking of labels, in servekit's reply format or stock TorchServe's."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from servekit.common.errors import UserError
from servekit.common.intervals import Interval, proportion
from servekit.common.loaded_archive import LoadedArchive
from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.messages import listed
from servekit.runtime.record import LABELS_FILE
from servekit.runtime.types import Json, NDArray
from servekit.tasks.base import Evaluation, Progress, Task, answer_all
from servekit.tasks.classifier import tags
from servekit.tasks.datasets.labelled_images import read_dataset
from servekit.tasks.frames import when

_TOP = 5
_NO_RANKING: Json = {"predictions": []}


class Classification(Task):
    name = "classifier"
    exporter = "servekit.tasks.classifier.export.ClassifierExporter"
    agreement_means = "the share of files with the same best label and close scores"
    default_top_k = 5

    def check(self, result: Any) -> bool:
        """A ranking may be empty, where no label reaches min_score."""
        if isinstance(result, dict) and "predictions" not in result:
            return all(type(score) is float and math.isfinite(score) for score in result.values())
        ranking = result["predictions"]
        return isinstance(ranking, list) and all(
            isinstance(each["label"], str) and math.isfinite(each["score"]) for each in ranking
        )

    def recognises(self, result: Any) -> bool:
        """Any object of numbers is a valid stock ranking, but only probabilities suggest one."""
        if not (self.is_valid(result) and result):
            return False
        return "predictions" in result or all(0 <= score <= 1 for score in result.values())

    def describe(self, result: Any) -> list[str]:
        if not isinstance(result.get("predictions"), list):
            return super().describe(result)
        ranking = result["predictions"]
        style = "6.1%" if all(0 <= each["score"] <= 1 for each in ranking) else "8.4g"
        lines = [f"{each['score']:{style}}  {each['label']}{when(each)}" for each in ranking]
        return lines or ["(no predictions)"]

    def evaluate(self, model: LoadedArchive, folder: Path, progress: Progress) -> Evaluation:
        labels = _labels(model)
        is_sigmoid = any(each.activation == "sigmoid" for each in model.record.networks.values())
        if len(labels) == 1 and not is_sigmoid:
            raise UserError(
                f"{model.record.name} has one label, which would always rank first. To score it, "
                "list two labels: the negative one, then the positive one."
            )
        warnings: list[str] = []
        examples = read_dataset(folder, labels, warnings.append, has_tags=is_sigmoid)
        if not any(each.classes for each in examples):
            raise UserError(
                f"The images in {folder} have no labels that the model knows. Put each in a "
                f"subfolder named for its class, such as {labels[0]!r}, or list them in labels.tsv."
            )
        options = _options_for_whole_ranking(model, max(_TOP, len(labels) if is_sigmoid else 0))
        results, failures = answer_all(model, [each.path for each in examples], progress, options)
        try:
            ranked = [
                {p["index"]: p["score"] for p in results.get(path, _NO_RANKING)["predictions"]}
                for path, _ in examples
            ]
        except (KeyError, TypeError):
            raise _not_a_classifier(model) from None

        evaluation = Evaluation(len(examples), {}, ".1%", failures, warnings)
        if all(len({labels[index] for index in each.classes}) == 1 for each in examples):
            for top in (1, _TOP) if len(labels) > _TOP and "top_k" in options else (1,):
                pairs = zip(examples, ranked, strict=True)
                hits = sum(bool(each.classes.intersection(list(own)[:top])) for each, own in pairs)
                evaluation.scores[f"top-{top}"] = proportion(hits, len(examples))
        if (is_sigmoid or len(labels) == 2) and "top_k" in options:
            indexes = range(len(labels))
            truth = np.array([[index in each.classes for index in indexes] for each in examples])
            # A file with no result scores as badly as it can.
            scores = np.array([[own.get(index, 0) for index in indexes] for own in ranked], float)
            has_failed = np.array([each.path in failures for each in examples])
            scores[has_failed] = ~truth[has_failed]
            _score_each_label(evaluation, labels, truth, scores, model.record.options)
        return evaluation

    def agreement(self, a: Any, b: Any) -> float:
        shifts = self.shifts(a, b)
        bests = [each for each in shifts if each.label in (best_label(a), best_label(b))]
        # Two labels that score alike may change places.
        sides = [each.live for each in bests], [each.new for each in bests]
        are_listed = best_label(a) in _ranked(b) and best_label(b) in _ranked(a)
        is_tie = are_listed and all(math.isclose(min(e), max(e), rel_tol=0.1) for e in sides)
        is_close = all(each.distance <= self.score_tolerance for each in shifts)
        return float(is_close and (best_label(a) == best_label(b) or is_tie))

    def score(
        self, folder: Path, labels: list[str], results: Mapping[Path, Any]
    ) -> dict[str, Interval]:
        hits = [
            bool(results[path]) and best_label(results[path]) in [labels[n] for n in classes]
            for path, classes in (read_dataset(folder, labels, has_tags=True) if labels else ())
            if classes and path in results
        ]
        return {"top-1": proportion(sum(hits), len(hits))} if hits else {}


TASK = Classification()


def best_label(result: Any) -> str | None:
    """None for an empty ranking."""
    return next(iter(_ranked(result)), None)


def _ranked(result: Any) -> list[str]:
    ranking = result.get("predictions")
    return [each["label"] for each in ranking] if isinstance(ranking, list) else list(result)


def _labels(model: LoadedArchive) -> list[str]:
    try:
        path = model.pipeline.handler.file(LABELS_FILE)
    except FileNotFoundError:
        raise _not_a_classifier(model) from None
    return path.read_text(encoding="utf-8-sig").splitlines()


def _score_each_label(
    evaluation: Evaluation, labels: list[str], truth: NDArray, scores: NDArray, options: Json
) -> None:
    is_binary = len(labels) == 1 or (len(labels) == 2 and (truth.sum(axis=1) == 1).all())
    if is_binary:
        evaluation.scores["ROC AUC"] = tags.with_interval(tags.roc_auc, truth, scores)
    else:
        metric = tags.mean_average_precision
        evaluation.scores["mean average precision"] = tags.with_interval(metric, truth, scores)
    if unseen := [label for index, label in enumerate(labels) if not truth[:, index].any()]:
        evaluation.warnings.append(
            f"No image has these labels, so they are not scored: {listed(unseen)}"
        )
    usual = options.get("min_score") or 0.5
    thresholds = [options.get("thresholds", {}).get(label, usual) for label in labels]
    evaluation.table = tags.label_table(labels, truth, scores, thresholds)


def _options_for_whole_ranking(model: LoadedArchive, count: int) -> dict[str, object]:
    """A user's copy of the handler may lack some of these options, or refuse None."""
    schema = model.pipeline.handler.Options
    wanted = {"top_k": count, "reply_format": "predictions", "thresholds": {}}
    options = {name: value for name, value in wanted.items() if name in schema.model_fields}
    for lifted in (options | {"min_score": None}, options | {"min_score": 0}):
        parsed = attempt(parse_options, schema, model.record.options | lifted)
        if not isinstance(parsed, RequestError):
            return lifted
    return options


def _not_a_classifier(model: LoadedArchive) -> UserError:
    return UserError(
        f"{model.record.name} does not answer as handlers/classifier.py does, with labels and "
        "`predictions`, so its accuracy can't be scored."
    )
