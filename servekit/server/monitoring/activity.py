"""A model's request, batch and error counts, read from the server's Prometheus metrics."""

from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from servekit.runtime.torchserve.batch_metrics import STAGES

# Each metric's title, and the name of its label.
_ANSWERS = {
    "servekit_predictions_total": ("labels", "label"),
    "servekit_flags_total": ("flags", "flag"),
    "servekit_warnings_total": ("warnings", "type"),
}


@dataclass
class Activity:
    requests: int
    batches: int  # as the model ran them
    stage_ms: dict[str, float]  # the mean for a batch
    errors: dict[str, int]  # by kind, the commonest first
    steps: dict[str, tuple[int, float]]  # a pipeline's: how often each ran, and its seconds in all
    answers: dict[str, dict[str, int]]  # the counts of labels, flags and warnings
    scores: dict[float, int]  # how many best scores were up to each bound
    engine_calls: int
    engine_batches: int
    engine_busy_seconds: float


def read_activity(metrics: str, model: str, version: str) -> Activity | None:
    """Sum one model version's metrics. Returns None if it has run no batch."""
    sums: defaultdict[str, float] = defaultdict(float)
    errors: defaultdict[str, int] = defaultdict(int)
    steps: defaultdict[str, dict[str, float]] = defaultdict(dict)
    answers: defaultdict[str, dict[str, int]] = defaultdict(dict)
    scores = {}
    ours = "\n".join(line for line in metrics.split("\n") if line.startswith("servekit_"))
    for family in text_string_to_metric_families(ours):
        for sample in family.samples:
            labels = sample.labels
            if (labels.get("model_name"), labels.get("model_version")) == (model, version):
                sums[sample.name.removeprefix("servekit_")] += sample.value
                if sample.name == "servekit_errors_total":
                    errors[labels["kind"]] += int(sample.value)
                elif sample.name == "servekit_best_score_bucket":
                    scores[float(labels["le"])] = int(sample.value)
                elif kind := _ANSWERS.get(sample.name):
                    answers[kind[0]][labels[kind[1]]] = int(sample.value)
                elif sample.name.startswith("servekit_step_"):
                    steps[labels["step"]][sample.name.split("_")[2]] = sample.value
    if not sums["batches_total"]:
        return None
    return Activity(
        requests=int(sums["requests_total"]),
        batches=int(sums["tensor_batches_total"] or sums["batches_total"]),
        stage_ms={
            stage: 1000 * sums[f"{stage}_seconds_sum"] / count
            for stage in STAGES
            if (count := sums[f"{stage}_seconds_count"])
        },
        errors={k: n for k, n in sorted(errors.items(), key=lambda pair: -pair[1]) if n},
        steps={k: (int(e.get("runs", 0)), e.get("seconds", 0)) for k, e in sorted(steps.items())},
        answers=dict(answers),
        scores=scores,
        engine_calls=int(sums["engine_calls_total"]),
        engine_batches=int(sums["engine_batches_total"]),
        engine_busy_seconds=sums["engine_busy_seconds_total"],
    )
