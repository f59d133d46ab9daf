"""The drills' command line, which `make drills ARGS="..."` runs."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from loadtests.drills import chaos
from loadtests.drills.budget import large_requests
from loadtests.drills.canaries import canaries
from loadtests.drills.faults import jvm_killed, roll_outs, worker_killed
from loadtests.drills.report import DrillReport
from loadtests.drills.server import DrillServer
from loadtests.drills.stress import large_uploads, overload, soak
from servekit.bench.load.payloads import read_images
from servekit.bench.load.plan import Target
from servekit.cli.main import new_app, run
from servekit.common.project import Project
from servekit.common.terminal import say
from servekit.runtime.cores import available_cores
from servekit.runtime.messages import suggest

# A drill takes a fresh server, and that server's capacity in requests a second.
DRILLS: dict[str, Callable[[DrillServer, float], DrillReport]] = {
    "roll-outs": lambda server, capacity: roll_outs(server, 0.4 * capacity, steps=10),
    "canaries": lambda server, _: canaries(server, users=2, percent=20),
    "worker": lambda server, capacity: worker_killed(server, 0.5 * capacity, margin=5),
    "jvm": lambda server, capacity: jvm_killed(server, 0.5 * capacity, margin=3),
    "overload": lambda server, capacity: overload(server, capacity, seconds=60, margin=12),
    "uploads": lambda server, capacity: large_uploads(server, 0.1 * capacity, [200, 200, 800]),
    "soak": lambda server, capacity: soak(server, 0.7 * capacity, count=20_000),
    "mixed": lambda server, _: chaos.mixed(server, 20_000, chaos.Pace()),
    "fleet": lambda server, _: chaos.fleet(server, 5_000, chaos.Pace()),
    "budget": lambda server, _: large_requests(server, chaos.copies_on(server), rate=5),
}
_MAX_IMAGES = 100
_FLEETS = {"fleet": (24, "1G"), "budget": (6, "700M")}  # copies of the model, and --memory


def drills(
    names: Annotated[list[str] | None, typer.Argument(metavar="[DRILL...]")] = None,
    model: Annotated[str, typer.Option(help="A built classifier.")] = "resnet18",
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: samples.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Serve HTTPS.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
) -> None:
    """Run drills, each on a private server.

    They are roll-outs, canaries, worker, jvm, overload, uploads, soak, mixed, fleet and budget.
    """
    for name in set(names or []) - DRILLS.keys():
        raise typer.BadParameter(f"There is no drill {name!r}. {suggest(name, DRILLS)}")
    project, has_failed = Project(), False
    files = read_images(Target(model=model, urls=[], images=images))[:_MAX_IMAGES]
    tls = {"--tls-cert": tls_cert, "--tls-key": tls_key}
    flags = [f"{flag}={path.resolve()}" for flag, path in tls.items() if path]
    archive = project.archive_path(model)
    for name in names or DRILLS:
        with ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="servekit-drill-")))
            more = []
            if name in _FLEETS:
                count, memory = _FLEETS[name]
                copies = chaos.write_fleet(archive, root, count)
                more = [f"--memory={memory}", *map(str, copies)]
            server = stack.enter_context(DrillServer(project, archive, files, root, flags + more))
            capacity = server.measure_capacity(16 * available_cores(), seconds=8, warm_up=2)
            say(f"{name} (capacity {capacity:.1f} requests/s)")
            report = DRILLS[name](server, capacity)
        for line in report.figures:
            say(f"  {line}")
        for line in report.failures + report.missed_targets:
            say(f"  FAILED: {line}")
            has_failed = True
    if has_failed:
        raise typer.Exit(1)


if __name__ == "__main__":
    (app := new_app()).command()(drills)
    run(app, "python -m loadtests.drills")
