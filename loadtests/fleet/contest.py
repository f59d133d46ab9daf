"""The three measures that servekit and its rivals share: models that fit, wakes, and Zipf."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from loadtests.drills.client import closed_loop
from loadtests.fleet.results import Contestant
from loadtests.fleet.site import Site
from loadtests.fleet.traffic import answers_a_second, lone_ms, watching_memory, zipf
from loadtests.rivals import rival, stock_command
from loadtests.study.environments import python_with
from servekit.common.errors import UserError
from servekit.common.memory import session_mib
from servekit.runtime.cores import available_cores
from servekit.server.archives.unpacking import unpack
from servekit.server.client import Client
from servekit.server.private import free_ports, private_settings

_RAY = "ray[serve]==2.61.0"
_USERS_A_CORE = 8
_RUNS, _RUN_SECONDS, _WARM_UP_SECONDS = 10, 8, 2
_SETTLE_SECONDS = 0.3  # for the last server to finish what a wake left it to do
_WAKES = 15


class Entrant(NamedTuple):
    """A running server that holds as many models as fit, and none of the last few."""

    url: str
    session: int
    awake: int
    start_seconds: float | None = None
    wake_ms: Sequence[float] = ()  # for a server that no request can wake


def run(site: Site, entrants: Mapping[str, Entrant]) -> dict[str, Contestant]:
    """The servers take turns in random order, at each wake and at each run of Zipf traffic."""
    rng, names = random.Random(0), list(entrants)
    results = {
        name: Contestant(awake=e.awake, start_seconds=e.start_seconds, wake_ms=list(e.wake_ms))
        for name, e in entrants.items()
    }
    for model in site.names[-_WAKES:]:
        for name in rng.sample(names, len(names)):
            if not entrants[name].wake_ms:
                time.sleep(_SETTLE_SECONDS)
                results[name].wake_ms.append(lone_ms(entrants[name].url, site.requests[model][0]))
    users, end = _USERS_A_CORE * available_cores(), _WARM_UP_SECONDS + _RUN_SECONDS
    for seed in range(_RUNS):
        for name in rng.sample(names, len(names)):
            entrant, result = entrants[name], results[name]
            with watching_memory(entrant.session, readings := [result.peak_mib]):
                samples = closed_loop(entrant.url, users, zipf(site.requests, seed), end)
            result.zipf_rates.append(answers_a_second(samples, _WARM_UP_SECONDS, end))
            result.zipf_failed += sum(bool(each.error) for each in samples) / len(samples) / _RUNS
            result.peak_mib = max(readings)
    return results


@contextmanager
def servekit(site: Site) -> Iterator[Entrant]:
    with site.serving(list(site.paths.values())) as started:
        for name in site.names[:-_WAKES]:
            lone_ms(started.url, site.requests[name][0])
        time.sleep(2)  # for the supervisor to settle on how many stay
        awake = [name for name in site.names if started.server.client.describe(name)["workers"]]
        if site.names[-1] in awake:
            raise UserError("No model had to sleep. Give a higher --count, or less --memory.")
        yield Entrant(started.url, started.server.state.pid, len(awake), started.seconds)


@contextmanager
def stock_torchserve(site: Site) -> Iterator[Entrant]:
    """It runs servekit's archives, so the engine is the same. It never evicts, so it gets the most
    popular models that fit, and refuses the rest. A wake is a call to its management API."""
    settings = private_settings(site.project)
    settings.properties |= {"load_models": "", "enable_model_api": "true"}
    command = stock_command(settings, site.folder, site.project.store)
    client = Client(settings.url("inference"), settings.url("management"), lambda _: None, 120)
    url = f"{settings.url('inference')}/predictions/"
    with rival(command, site.folder, f"{settings.url('inference')}/ping") as session:
        wakes = []

        def wake(name: str) -> None:
            client.register(str(unpack(site.project, site.paths[name], False)), 0, {})
            began = time.monotonic()
            client.scale(name, 1)
            lone_ms(url, site.requests[name][0])
            wakes.append(1000 * (time.monotonic() - began))

        fit = _fill(site, session, wake)
        for name in site.names[fit : len(wakes)]:
            client.scale(name, 0)
        yield Entrant(url, session, fit, wake_ms=wakes)


@contextmanager
def ray_serve(site: Site) -> Iterator[Entrant]:
    """A replica for each core multiplexes servekit's own pipeline, with its cache of networks."""
    python, cores = python_with([_RAY], site.folder / "ray"), available_cores()
    folders = [str(unpack(site.project, path, False)) for path in site.paths.values()]
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}/predictions/"

    @contextmanager
    def serving(per_replica: int) -> Iterator[int]:
        command = [str(python), "-m", "loadtests.fleet.with_ray", str(port), str(per_replica)]
        with rival([*command, *folders], site.folder, f"{url}ready") as session:
            yield session

    def wake(name: str) -> float:
        return lone_ms(url, site.requests[name][0])

    with serving(len(folders)) as session:
        fit = _fill(site, session, wake)
    with serving(max(1, fit // cores)) as session:
        for name in site.names[: min(fit, len(folders) - _WAKES)]:
            wake(name)
        yield Entrant(url, session, fit)


def _fill(site: Site, session: int, wake: Callable[[str], object]) -> int:
    """Wake models until the budget is passed, and return how many were within it."""
    for count, name in enumerate(site.names):
        wake(name)
        if session_mib(session) > site.budget_mib:
            return count
    return len(site.names)
