"""The model of plan.json. docs/planning.md describes the format."""

from typing import Literal

from pydantic import BaseModel

from servekit.bench.analysis.result import Goal
from servekit.common.intervals import Interval
from servekit.runtime.record import Hardware

PLAN_FILE = "plan.json"
HOURS_A_MONTH = 730


class Share(BaseModel):
    """One model's part of a machine."""

    rate: float
    p99_ms: float | None  # predicted; None if over 1% of its requests would be refused
    target_ms: float | None
    cores: float  # that its requests use


class PlannedMachine(BaseModel):
    models: dict[str, Share]
    headroom: float
    headroom_low: float | None = None  # the bounds that a calibration's 95% interval gives
    headroom_high: float | None = None
    busy_cores: float
    awake_mib: float  # the server's memory with every model awake
    wakes_per_second: float


class Measured(BaseModel):
    rate: float
    predicted_p99_ms: float | None  # with the load generator on the same cores
    p99_ms: Interval
    goal: Goal


class Proof(BaseModel):
    """A real load test of the machine with the least headroom."""

    models: dict[str, Measured]
    predicted_busy_cores: float  # with the load generator's
    busy_cores: float | None
    folder: str  # of its result, beside plan.json
    planned_machines: int  # when it was run
    slowdown: float | None = None  # after a miss, the factor on its models' costs in the next plan

    @property
    def missed(self) -> list[str]:
        return [name for name, each in self.models.items() if each.goal.verdict == "missed"]


class FleetPlan(BaseModel):
    format: Literal[1] = 1
    created: str
    hardware: Hardware  # on which the models were profiled
    cores: int
    memory_mib: int
    growth: float  # the factor on the rates at which every target is still met
    spare: int
    price: float | None  # of a machine for an hour
    machines: list[PlannedMachine]  # the least headroom first
    lower_bound: int
    resource_bound: int
    one_each: int
    impossible: dict[str, str]  # by model, why its target can't be met
    calibration: Interval = Interval()  # the real costs, over the profiles'
    proofs: list[Proof] = []
    warnings: list[str] = []

    @property
    def model_count(self) -> int:
        return len({name for machine in self.machines for name in machine.models})

    @property
    def is_extrapolated(self) -> bool:
        return self.cores != self.hardware.cores

    def monthly_cost(self, machines: int) -> float:
        return HOURS_A_MONTH * (self.price or 0) * (machines + self.spare)
