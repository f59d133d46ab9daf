"""Compare the planner's predicted headroom with the headroom that real load finds.

    python -m loadtests.benchmarks.plan_accuracy PHOTOS BANNERS [MIX...]

Run this in a project with resnet18, resnet50, ocr and a pipeline named cascade built. Rates and
targets are multiples of each model's profiled time, so the mixes load any machine alike.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loadtests.copies import copy_as
from servekit.bench.analysis.runs import Run
from servekit.bench.analysis.stats import quantile_of
from servekit.bench.commands import Benchmark
from servekit.bench.load.generator import generate
from servekit.bench.load.plan import WARM_UP_SECONDS, Load, Plan, Target
from servekit.bench.load.targets import prepare_mix
from servekit.bench.load.traffic_file import Demand
from servekit.common.archive import Archive
from servekit.common.project import Project
from servekit.common.terminal import counter, say
from servekit.planning.calibration import calibrate
from servekit.planning.other_load import USUAL_LIMIT, OtherLoad
from servekit.planning.profiles import Profiles, target_on
from servekit.planning.proof import Prover
from servekit.planning.simulation import simulating
from servekit.planning.workload import Machine, Model, slowed
from servekit.runtime.cores import available_cores
from servekit.runtime.record import Priority
from servekit.server.private import private_server
from servekit.supervisor.budget import Budget

SECONDS, WARM_UP, CALIBRATION = 30, 4, 30
STEP = 1.2  # the planner's default growth, so the first load is one that it calls safe


class Group(NamedTuple):
    """Models that are alike. Their replies are pooled, since a quiet one alone gets too few."""

    source: str
    load: float  # the group's share of the cores
    target: float  # times a request's CPU time, which for models that sleep includes a wake
    copies: int = 1
    priority: Priority = "normal"


MIXES = {
    "one, loose": ("3G", [Group("resnet18", 0.4, 15)]),
    "two sizes, tight": ("3G", [Group("resnet18", 0.25, 10), Group("resnet50", 0.2, 7)]),
    "a pipeline": ("3G", [Group("cascade", 0.3, 15), Group("resnet18", 0.2, 20)]),
    "low priority": (
        "3G",
        [Group("resnet50", 0.2, 8), Group("resnet18", 0.3, 40, priority="low")],
    ),
    "beside OCR": ("3G", [Group("resnet18", 0.35, 25), Group("ocr", 0.15, 25)]),
    "a tail that sleeps": ("800M", [Group("resnet18", 0.3, 30), Group("resnet18", 0.02, 6, 24)]),
}


def measured_headroom(worst_at: Callable[[float], float], start: float) -> float:
    """Step the load until the worst p99 crosses its target, and interpolate on logs."""
    factor, worst = start, worst_at(start)
    step = STEP if worst <= 1 else 1 / STEP
    while ((following := worst_at(factor * step)) <= 1) == (worst <= 1):
        factor, worst = factor * step, following
    return float(factor * step ** (math.log(worst) / math.log(worst / following)))


def worst_ratio(run: Run, groups: Sequence[Sequence[Model]]) -> float:
    ratios = []
    for models in groups:
        samples = run.only({each.name for each in models}).measured
        seconds = [WARM_UP + SECONDS if each.error else each.latency_ms / 1000 for each in samples]
        ratios.append(quantile_of(seconds, 0.99) / models[0].limit_seconds)
    return max(ratios)


def measure(project: Project, mix: str, images: dict[str, Path]) -> str:
    (memory, groups), cores = MIXES[mix], available_cores()
    other_load, budget = OtherLoad(USUAL_LIMIT, say), Budget.of(memory)
    profiles = Profiles(project, other_load)
    archives, demands, grouped = [], [], list[list[Model]]()
    for group in groups:
        source, folder = Archive.read(project.archive_path(group.source)), images[group.source]
        profile = profiles.profile(source, folder)
        seconds = profile.cpu_seconds + (group.copies > 1) * profile.wake_seconds
        rate = group.load * cores / profile.cpu_seconds / group.copies
        grouped.append([])
        for number in range(group.copies):
            archive, name = source, f"{group.source}-{group.priority}-{number}"
            if group.copies > 1 or group.priority != "normal":
                copies = project.state / "plan-accuracy"
                archive = Archive.read(copy_as(source, name, copies, priority=group.priority))
            archives.append(archive)
            demands.append(Demand(archive.name, rate, 1000 * group.target * seconds, folder))
            grouped[-1].append(profiles.model(demands[-1], archive))
    rates = {model: model.rate for models in grouped for model in models}
    machine = Machine(cores, budget.size, max(each.profile.base_bytes for each in rates))
    with simulating(machine) as simulator:
        by_name = {each.name: each for each in archives}
        prover = Prover(project, by_name, {e.model: e for e in demands}, simulator, other_load)
        out, progress = (
            project.state / "plan-accuracy/calibration",
            partial(counter, description="Runs"),
        )
        short = Benchmark(1, CALIBRATION, WARM_UP_SECONDS, 120, None, 1, None, out, progress)
        costs, worsts = (
            calibrate(rates, simulator, lambda e: prover.measure(e, short)),
            list[float](),
        )
        plain, predicted, low, high = (
            simulator.headroom(slowed(rates, factor or 1), with_generator=True)
            for factor in (1, costs.value, costs.high, costs.low)
        )
    with private_server(project, archives, budget) as server:
        located = target_on(server, demands[0].model)
        targets = prepare_mix(located, demands, None, server.client.timeout, server=server)

        def worst_at(factor: float) -> float:
            worsts.append(worst_ratio(send(targets, factor, len(worsts)), grouped))
            say(f"  at {factor:.2f} of the rates, worst p99 is {worsts[-1]:.2f} of its target")
            return worsts[-1]

        measured = measured_headroom(worst_at, low / STEP)
    return (
        f"{mix}: headroom {predicted:.2f} ({low:.2f} to {high:.2f}; {plain:.2f} uncalibrated) "
        f"predicted and {measured:.2f} measured "
        f"({predicted / measured - 1:+.0%}); at the safe load, p99 is {worsts[0]:.0%} of its target"
    )


def send(targets: list[Target], factor: float, seed: int) -> Run:
    load = Load(mode="rate", amount=factor * sum(each.rate or 0 for each in targets))
    return generate(
        Plan(targets=targets, load=load, seconds=SECONDS, warm_up=WARM_UP, timeout=120, seed=seed)
    )


if __name__ == "__main__":
    if len(sys.argv) < 3 or set(sys.argv[3:]) - MIXES.keys():
        sys.exit(f"{__doc__}\nThe mixes are: {'; '.join(MIXES)}")
    photos, banners = map(Path, sys.argv[1:3])
    for chosen in sys.argv[3:] or MIXES:
        say(measure(Project(), chosen, defaultdict(lambda: photos, ocr=banners)))
