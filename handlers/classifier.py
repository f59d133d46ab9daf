"""Image classification: the best labels for an image, with their scores."""

from typing import Any, Literal

import numpy as np
from pydantic import Field

from servekit.runtime import BadRequest, BaseOptions, Image, ImageHandler, NDArray, output


class Classifier(ImageHandler):
    task = "classifier"  # remove this line from a copy that changes the reply
    may_share_process = True  # remove this line from a copy that changes process-wide state

    class Options(BaseOptions):
        top_k: int = Field(default=5, ge=1, description="The number of labels to return.")
        reply_format: Literal["predictions", "stock"] = Field(
            default="predictions",
            description="stock replies {label: score}, as TorchServe's image_classifier does.",
        )
        min_score: float | None = Field(default=None, description="The lowest score to return.")
        thresholds: dict[str, float] = Field(
            default={}, description="By label, a lowest score in place of min_score."
        )

    def setup(self) -> None:
        self.labels = self.file("labels.txt").read_text(encoding="utf-8").splitlines()
        # What the build found that the network's outputs still need: softmax, sigmoid or none.
        self.activation = self.file("model.activation.txt").read_text(encoding="utf-8").strip()
        self.min_side = self.networks["model"].min_side

    def preprocess(self, image: Image) -> NDArray:
        return self.networks["model"].fit(image)

    def working_bytes(self, width: int, height: int) -> float:
        return 1.25 * width * height  # `fit` copies at most a grey image

    def postprocess(self, logits: NDArray, options: Options) -> dict[str, Any]:
        scores = activate(logits.reshape(-1), self.activation)
        if len(scores) == 1 and len(self.labels) == 2:  # binary: the score is the second label's
            scores = np.array([1 - scores[0], scores[0]])
        if options.min_score is not None or options.thresholds:
            best = np.flatnonzero(scores.astype(float).round(6) >= self.lowest_scores(options))
        else:  # a stable sort of every class is slow, and a plain one is not
            best = np.flatnonzero(scores >= np.sort(scores)[-options.top_k :][0])
        best = best[np.argsort(-scores[best], kind="stable")]
        predictions: list[dict[str, Any]] = [
            {"label": self.labels[index], "index": index, "score": round(float(scores[index]), 6)}
            for index in best[: options.top_k].tolist()
        ]
        if options.reply_format == "predictions":
            return {"predictions": predictions}
        stock: dict[str, Any] = {}
        for each in predictions:  # ImageNet has two cranes: the better one keeps the name
            stock.setdefault(each["label"], each["score"])
        return stock

    def lowest_scores(self, options: Options) -> NDArray:
        if unknown := options.thresholds.keys() - set(self.labels):
            raise BadRequest(f"Option thresholds: the model has no label {min(unknown)[:50]!r}.")
        usual = -np.inf if options.min_score is None else options.min_score
        return np.array([options.thresholds.get(label, usual) for label in self.labels])

    @output("labels", "BYTES", shape=[-1], padding="")
    def best_labels(self, reply: dict[str, Any]) -> list[str]:
        return [label for label, _ in ranking(reply)]

    @output("scores", "FP32", shape=[-1], padding=-1)
    def best_scores(self, reply: dict[str, Any]) -> list[float]:
        return [score for _, score in ranking(reply)]


def ranking(reply: dict[str, Any]) -> list[tuple[str, float]]:
    """Read labels and scores from either reply_format. A copy of this handler with another reply
    should drop this function and the two outputs."""
    if isinstance(reply.get("predictions"), list):
        return [(each["label"], each["score"]) for each in reply["predictions"]]
    return list(reply.items())


def activate(logits: NDArray, activation: str) -> NDArray:
    if not np.isfinite(logits.max()):  # or min_score would pass this off as "no label"
        raise ValueError("The network's output is not a number.")
    if activation == "none":
        return logits
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))  # this form never overflows
    weights: NDArray = np.exp(logits - logits.max())
    return weights / float(weights.sum())
