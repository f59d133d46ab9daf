"""How near the tuner's pick is to the true best, over hundreds of simulated models."""

import random
from statistics import mean

import pytest

from servekit.tuning.space import Space
from tests.unit.tuning.test_search import (
    RUN_SECONDS,
    SEARCH_SECONDS,
    START_SECONDS,
    SimulatedRunner,
    random_surface,
    search,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("cores", [2, 16])
def test_the_pick_is_near_the_grids_best_in_a_quarter_of_its_time(cores):
    grid, shares, times = Space.for_machine(cores).grid(), [], []
    for seed in range(300):
        rng = random.Random(seed)
        runner = SimulatedRunner(random_surface(rng, cores), rng)
        shares.append(runner.speed(search(runner, cores, seed=seed)) / max(map(runner.speed, grid)))
        times.append(runner.spent)
    within = mean(share >= 0.95 for share in shares)
    print(
        f"{cores} cores: {within:.1%} within 5%, mean {mean(shares):.1%}, least {min(shares):.1%}"
    )
    assert within >= 0.9
    assert mean(shares) >= 0.98
    assert max(times) <= SEARCH_SECONDS
    grid_seconds = len(grid) * (START_SECONDS + 3 * RUN_SECONDS)  # as the tune_grid benchmark takes
    assert mean(times) <= grid_seconds / 4
