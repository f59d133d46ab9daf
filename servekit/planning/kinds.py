"""The kinds of machine that a placement chooses among, and which models each kind suits."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from servekit.planning.workload import Machine, Model

LEVELS = (0.95, 0.88, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.15, 0.05)  # of a machine's cores
# Under least-recently-used eviction, every model stays awake for about the same time after its
# last request (Che's approximation). So the models' memory and wakes add up over a machine.
AWAKE_SECONDS = (math.inf, 60, 10)
_RARE_WAKES = 0.001  # of a model's requests, too few to move its p99
_SLOW_SECONDS = 0.3


class Sleepers(IntEnum):
    NONE = 0
    OTHERS = 1
    ITSELF = 2


class Conditions(NamedTuple):
    """What a model has to bear on a machine, apart from its load."""

    sleepers: Sleepers
    has_slow_models: bool  # whose batches hold the cores for long

    def is_as_hard_as(self, other: "Conditions") -> bool:
        return self.sleepers >= other.sleepers and self.has_slow_models >= other.has_slow_models


@dataclass(eq=False)
class Item:
    """A model to place, with what simulations have shown that it can bear."""

    model: Model
    rate: float
    most_rate: float  # on one machine
    levels: dict[Conditions, float] = field(default_factory=dict)  # the most load; 0 for none

    @property
    def is_slow(self) -> bool:
        return self.model.profile.request_seconds > _SLOW_SECONDS

    @property
    def best_kind(self) -> "Kind":
        return Kind(self.level(Conditions(Sleepers.NONE, self.is_slow)), math.inf, self.is_slow)

    def fails_wherever(self, other: Model, rate: float) -> bool:
        """Whether it must fail wherever `other` fails at this rate."""
        own = self.model
        is_alike = own.priority == other.priority and own.profile == other.profile
        is_alike &= (own.is_auto, own.is_pinned) == (other.is_auto, other.is_pinned)
        return is_alike and self.rate >= rate and own.limit_seconds <= other.limit_seconds

    def level(self, conditions: Conditions) -> float:
        known = (level for each, level in self.levels.items() if conditions.is_as_hard_as(each))
        return min(known, default=LEVELS[0])


class Kind(NamedTuple):
    level: float  # the most load
    awake_seconds: float  # that an idle model stays awake at least
    has_slow_models: bool

    def asleep_share(self, item: Item, rate: float) -> float:
        """The share of the time, and so of its requests, at which a model is asleep."""
        return 0 if item.model.is_pinned else math.exp(-rate * self.awake_seconds)

    def conditions(self, item: Item, rate: float) -> Conditions:
        sleepers = Sleepers.NONE if math.isinf(self.awake_seconds) else Sleepers.OTHERS
        if self.asleep_share(item, rate) > _RARE_WAKES:
            sleepers = Sleepers.ITSELF
        return Conditions(sleepers, self.has_slow_models)

    def suits(self, item: Item, rate: float) -> bool:
        is_allowed = self.has_slow_models or not item.is_slow
        return is_allowed and self.level <= item.level(self.conditions(item, rate))

    def cost(self, item: Item, rate: float, machine: Machine) -> tuple[float, float]:
        """The shares that a model takes of this kind's allowed load, and of its memory."""
        profile, asleep = item.model.profile, self.asleep_share(item, rate)
        cores = rate * (profile.cpu_seconds + asleep * profile.wake_seconds)
        held = (1 - asleep) * item.model.awake_bytes(rate, machine)
        return cores / (self.level * machine.cores), min(1, held / machine.room)
