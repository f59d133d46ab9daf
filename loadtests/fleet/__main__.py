"""The fleet benchmark's command line, which `make fleet-benchmark ARGS="..."` runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from loadtests.fleet import contest, measures
from loadtests.fleet.results import Contestant, Results, interval
from loadtests.fleet.site import Site
from servekit.bench.analysis.stats import mean_interval, paired_ratio
from servekit.bench.load.payloads import read_images
from servekit.bench.load.plan import Target
from servekit.cli.main import new_app, run
from servekit.common.archive import Archive
from servekit.common.project import Project
from servekit.common.terminal import say
from servekit.runtime.cores import available_cores
from servekit.runtime.messages import suggest

_CONTESTANTS = {
    "servekit": ("servekit", contest.servekit),
    "ray": ("Ray Serve", contest.ray_serve),
    "stock": ("stock TorchServe", contest.stock_torchserve),
}
_MAX_IMAGES = 100


def benchmark(
    parts: Annotated[list[str] | None, typer.Argument(metavar="[PART...]")] = None,
    model: Annotated[str, typer.Option(help="A built classifier, to copy.")] = "resnet18",
    count: Annotated[int, typer.Option(min=20, help="How many copies.")] = 200,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The budget.")] = "3G",
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: samples.")] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A checkout of another release, with the model built."),
    ] = None,
) -> None:
    """Measure a fleet. The parts are scale, start, traffic, fairness, servekit, ray and stock."""
    runners: dict[str, Callable[[Site], Iterator[str]]] = {
        "scale": measures.scale,
        "start": measures.start,
        "traffic": measures.traffic,
        "fairness": measures.fairness,
    }
    known = [*runners, *_CONTESTANTS]
    for part in set(parts or []) - set(known):
        raise typer.BadParameter(f"There is no part {part!r}. {suggest(part, known)}")
    project = Project()
    files = read_images(Target(model=model, urls=[], images=images))[:_MAX_IMAGES]
    site = Site(project, Archive.read(project.archive_path(model)), files, count, memory)
    saved = site.project.root / f"{count}-in-{memory}.json"
    results = Results(title=f"{count} copies of {model} in {memory}, on {available_cores()} cores")
    if saved.exists():
        results = Results.model_validate_json(saved.read_bytes())
    for part in (each for each in parts or known if each in runners):
        say(part)
        results.figures[part] = []
        for line in runners[part](site):
            say(f"  {line}")
            results.figures[part].append(line)
        saved.write_text(results.model_dump_json(indent=2))
    with ExitStack() as stack:
        servers = [(*_CONTESTANTS[each], site) for each in parts or known if each in _CONTESTANTS]
        if baseline:
            servers.insert(1, (baseline.name, contest.servekit, site.of_release(baseline)))
        entrants = {name: stack.enter_context(start(own)) for name, start, own in servers}
        if entrants:
            results.contestants = contest.run(site, entrants)
            saved.write_text(results.model_dump_json(indent=2))
    for name in entrants:
        say(name)
        for line in _describe(results.contestants[name], results.contestants.get("servekit")):
            say(f"  {line}")
    if results.contestants:
        results.draw(chart := saved.with_suffix(".png"))
        say(f"The chart is {chart}")


def _describe(one: Contestant, ours: Contestant | None) -> Iterator[str]:
    if one.start_seconds:
        yield f"ready in {one.start_seconds:.1f} s, with any unpacking and checking"
    yield f"{one.awake} models fit, and a wake takes {interval(mean_interval(one.wake_ms))} ms"
    yield f"Zipf: {interval(mean_interval(one.zipf_rates))} answers a second"
    yield f"  {one.zipf_failed:.1%} of the requests failed, with at most {one.peak_mib:,.0f} MiB"
    if ours and ours is not one:
        ratio = paired_ratio(ours.zipf_rates, one.zipf_rates)
        yield f"servekit's answers over these: {interval(ratio)}"
        if len(ours.wake_ms) == len(one.wake_ms):
            yield f"servekit's wake over this: {interval(paired_ratio(ours.wake_ms, one.wake_ms))}"


if __name__ == "__main__":
    (app := new_app()).command()(benchmark)
    run(app, "python -m loadtests.fleet")
