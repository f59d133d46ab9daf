"""A request's time by stage, from the replies' Server-Timing headers."""

import re
from collections.abc import Collection

from servekit.bench.analysis.runs import Run

_STAGES = re.compile(r"([^\s,;]+);dur=([\d.]+)")
_PART_OF_STAGE = {"decode": "decode", "preprocess": "decode", "postprocess": "reply"}

_NAME_AND_ADVICE = {
    "model": ("The model", "use a lighter network, more cores or a GPU"),
    "decode": ("Decoding", "send smaller images, set the handler's min_side, or add cores"),
    "handler": ("The handler", "profile its code, or add cores"),
    "reply": ("Receiving and replying", "use raw bodies, more images a request or smaller replies"),
}


def stage_ms(timing: str) -> dict[str, float]:
    return {name: float(ms) for name, ms in _STAGES.findall(timing)}


class Breakdown:
    def __init__(self, networks: Collection[str]) -> None:
        self._parts = _PART_OF_STAGE | dict.fromkeys([*networks, "model"], "model")
        self._ms = dict.fromkeys(["queue", "decode", "model", "handler", "reply"], 0.0)
        self._requests = 0

    def add(self, run: Run) -> None:
        for sample in run.measured:
            if not sample.error and (stages := stage_ms(sample.timing)):
                self._add(stages, 1000 * (sample.end - sample.sent))

    def _add(self, stages: dict[str, float], total: float) -> None:
        self._requests += 1
        queue, in_worker = stages.pop("queue", None), stages.pop("in-worker", 0)
        # The handler of an archive built elsewhere reports no stages.
        for name, ms in (stages or {"handler": in_worker}).items():
            self._ms[self._parts.get(name, "handler")] += ms
            total -= ms
        # Only the front times the queue. Without it, the rest of the time is mostly the queue's.
        queue = max(0.0, total) if queue is None else queue
        self._ms["queue"] += queue
        self._ms["reply"] += max(0.0, total - queue)

    def mean_ms(self) -> dict[str, float]:
        return {part: ms / self._requests for part, ms in self._ms.items() if ms}


def bottleneck(mean_ms: dict[str, float], may_use_int8: bool) -> str:
    """Name the slowest stage, with advice. The queue is left out, since it is only a symptom."""
    work = {part: ms for part, ms in mean_ms.items() if part != "queue"}
    if not work:
        return "The server reports no stages, so the bottleneck is not known."
    largest = max(work, key=work.__getitem__)
    (name, advice), share = _NAME_AND_ADVICE[largest], work[largest] / sum(work.values())
    if largest == "model" and may_use_int8:
        advice = f"give the network a `calibration` folder and `precision: int8`, or {advice}"
    return (
        f"{name} is the bottleneck: it takes {share:.0%} of a request's time outside the queue. "
        f"For more speed, {advice}."
    )
