"""The model of tune.json. docs/tuning.md describes the format."""

from typing import Any, Literal

from pydantic import BaseModel

from servekit.bench.analysis.result import Goal, Summary
from servekit.bench.load.plan import Load
from servekit.common.intervals import Interval
from servekit.runtime.record import Hardware
from servekit.tuning.space import Candidate
from servekit.tuning.state import FORMAT, Trial

OUTCOME_FILE = "tune.json"


class Validated(BaseModel):
    """The figures from one candidate's validation runs."""

    candidate: Candidate
    load: Load
    rounds: int
    summary: Summary
    goal: Goal | None
    memory_mib: float
    time_ms: dict[str, float]  # a request's mean, by part


class Outcome(BaseModel):
    format: int = FORMAT
    model: str
    hardware: Hardware
    p99_ms: float | None
    max_memory_mib: float | None
    seconds: float
    verdict: Literal["better", "no gain", "missed"]
    current: Candidate
    winner: Candidate | None
    proven: dict[Literal["winner", "current"], Validated] = {}
    gain: Interval = Interval()
    queue_size: int | None = None
    settings: dict[str, Any] = {}  # the keys to set, when the verdict is "better"
    trials: list[Trial]
    may_use_int8: bool = False  # a network runs on the CPU in a wider precision
    warnings: list[str] = []
