"""What `serve` tells the supervisor at the start, and what it and the front then exchange."""

from servekit.front.reports import Message, PoolReport
from servekit.runtime.types import Json
from servekit.supervisor.budget import Budget

SETUP_FILE = "fleet.json"


class Setup(Message):
    budget: Budget
    cores: int
    loads_all: bool  # else a model that has passed its check starts asleep
    all_fixed: bool  # config.properties gives every model a number of workers
    fixed: set[str]  # the models to which it gives one


class PoolUpdate(PoolReport):
    id: str
    is_removed: bool = False
    is_at_start: bool = False
    was_checked: bool = False  # by an earlier supervisor
    is_managed: bool = True  # else TorchServe runs its workers
    is_scaled: bool = False  # the management API has set its limit
    is_awaited: bool = False  # a management call waits for its workers
    waiting_since: float | None = None
    last_used: float = 0
    description: Json | None = None  # a worker's, after the model's first load


class Reservation(Message):
    """Memory that a large upload or request has asked for."""

    id: str
    model: str | None = None  # its pool's id, or None for an upload
    worker: str | None = None  # set once the request runs
    needed: int
    wanted: int  # with this much, the request may borrow cores
    granted: int = 0
    since: float
    # The supervisor fills these in.
    taken: int = 0  # of what was granted, the bytes that the worker now holds
    due_since: float | None = None  # when room was first made for it


class StateUpdate(Message):
    models: list[PoolUpdate]  # those that have changed
    reservations: list[Reservation]  # all of them, the oldest first
    passing_bytes: int  # that the JVM holds for uploads and replies
    has_free_core: bool


class ScalingCommands(Message):
    """What the front is to do for one model, until it hears otherwise."""

    target: int
    failure: str | None  # while this is set, requests get it as a 503
    is_checked: bool
    weight: float
    threads: int
    group: str | None  # the first workers of the models in one group share processes
    environment: dict[str, str]


class Decisions(Message):
    commands: dict[str, ScalingCommands] = {}  # those that have changed, by model id
    start: list[str] = []  # a model's id for each new worker
    retire: list[str] = []  # workers' ids
    woken: list[str] = []
    evicted: list[str] = []
    granted: dict[str, int] = {}  # bytes, by a reservation's id
    too_large: dict[str, str] = {}  # why a reservation can never be granted
    no_room: dict[str, str] = {}  # why one can't be granted now
    worker_bytes: dict[str, int] = {}
    used_bytes: int = 0
    budget_bytes: int = 0
