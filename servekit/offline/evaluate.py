"""A built classifier's accuracy on a labelled folder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from servekit.errors import UserError
from servekit.offline.accuracy import Estimate, proportion
from servekit.offline.dataset import Example, read_dataset
from servekit.offline.model import Model
from servekit.runtime.errors import RequestError
from servekit.runtime.record import LABELS_FILE


@dataclass
class Evaluation:
    count: int
    scores: dict[str, Estimate]
    failures: dict[Path, str]  # counted as wrong answers


def evaluate_classifier(
    model: Model, folder: Path, progress: Callable[[list[Example]], Iterable[Example]] = iter
) -> Evaluation:
    handler = model.pipeline.handler
    not_a_classifier = UserError(
        f"{model.record.name} does not answer as handlers/classifier.py does, with labels and "
        "`predictions`, so its accuracy can't be scored."
    )
    try:
        labels = handler.file(LABELS_FILE).read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        raise not_a_classifier from None
    examples = read_dataset(folder, labels)
    if not examples[0].classes:
        raise UserError(
            f"The images in {folder} have no labels that the model knows. Put each in a subfolder "
            f"named for its class, such as {labels[0]!r}, or list them in labels.tsv."
        )

    wanted = {"top_k": 5, "reply_format": "predictions"}
    options = {key: value for key, value in wanted.items() if key in handler.Options.model_fields}
    top1 = top5 = 0
    failures = {}
    for example in progress(examples):
        (reply,) = model.answer([example.path.read_bytes()], **options)
        if isinstance(reply, RequestError):
            failures[example.path] = str(reply)
            continue
        try:
            ranked = [prediction["index"] for prediction in reply["predictions"]]
        except (KeyError, TypeError):
            raise not_a_classifier from None
        top1 += bool(example.classes.intersection(ranked[:1]))
        top5 += bool(example.classes.intersection(ranked[:5]))

    scores = {"top-1": proportion(top1, len(examples))}
    if len(labels) > 5 and "top_k" in options:
        scores["top-5"] = proportion(top5, len(examples))
    return Evaluation(len(examples), scores, failures)
