"""Time the planner on large fleets, from measured profiles.

    python -m loadtests.benchmarks.plan_fleets PHOTOS BANNERS

Run this in a project with resnet18, resnet50 and ocr built.
"""

import random
import sys
import time
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.project import Project
from servekit.common.terminal import say
from servekit.planning import text
from servekit.planning.other_load import USUAL_LIMIT, OtherLoad
from servekit.planning.planner import Planner
from servekit.planning.profiles import Profiles
from servekit.planning.simulation import simulating
from servekit.planning.workload import Model
from servekit.runtime.cores import available_cores
from servekit.supervisor.budget import parse_budget

MEMORY, GROWTH = "6G", 1.2


def plan(models: list[Model]) -> None:
    planner, began = Planner(parse_budget(MEMORY), available_cores(), GROWTH), time.monotonic()
    with simulating(planner.machine(models)) as simulator:
        planned, _ = planner.plan(models, simulator)
    say(f"{text.answer(planned)} Planned in {time.monotonic() - began:.0f} s.")
    say("\n".join([*text.lines(planned), *planned.impossible.values()]))


def speed(photos: Path, banners: Path) -> None:
    """500 models of three kinds, with log-normal loads and targets from tight to loose."""
    project = Project()
    profiles = [
        Profiles(project, OtherLoad(USUAL_LIMIT, say)).profile(
            Archive.read(project.archive_path(name)), images
        )
        for name, images in {"resnet18": photos, "resnet50": photos, "ocr": banners}.items()
    ]
    for seed in range(2):
        rng, models = random.Random(seed), []
        for number in range(500):
            (profile,) = rng.choices(profiles, [12, 7, 1])
            rate = rng.lognormvariate(-5.5, 2) / profile.cpu_seconds
            slowest = 1000 * profile.cpu_seconds * max(profile.costs)
            models.append(Model(f"m{number}", rate, rng.choice([3, 10, 50]) * slowest, profile))
        plan(models)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    speed(Path(sys.argv[1]), Path(sys.argv[2]))
