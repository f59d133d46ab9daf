"""The plan command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from servekit.bench.load.plan import TIMEOUT_SECONDS, WARM_UP_SECONDS, counted
from servekit.cli.benchmarks import Out, positive_number
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.terminal import counter, say
from servekit.runtime.cores import available_cores

_RUNS = 5


def plan(
    file: Annotated[
        Path, typer.Argument(metavar="[FILE]", help="A CSV of models, rates and targets.")
    ] = Path("traffic.csv"),
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Each server's budget. Default: 75% of this machine."),
    ] = None,
    growth: Annotated[
        int,
        typer.Option(min=0, max=9000, metavar="PERCENT", help="Leave room for this much more."),
    ] = 20,
    spare: Annotated[int, typer.Option(min=0, metavar="N", help="Machines to keep idle.")] = 0,
    price: Annotated[float | None, positive_number("P", "A machine's price for an hour.")] = None,
    cores: Annotated[
        int | None, positive_number("N", "Extrapolate to machines with this many cores.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The images for rows that name none.")
    ] = None,
    prove: Annotated[
        bool, typer.Option("--prove", help="Send the tightest machine its real load.")
    ] = False,
    duration: Annotated[float, positive_number("S", "The length of a proof's five runs.")] = 20,
    calibrate: Annotated[
        float,
        typer.Option(
            min=0, max=3600, metavar="S", help="The seconds of real load that correct the profiles."
        ),
    ] = 30,
    other_load: Annotated[
        int,
        typer.Option(min=0, max=100, metavar="PERCENT", help="Of the cores, for other processes."),
    ] = 15,
    out: Out = None,
    from_prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Write FILE from peak rates, and stop.")
    ] = None,
    days: Annotated[float, positive_number("N", "How far back to look for peaks.")] = 7,
) -> None:
    """Find the fewest machines that meet every model's latency target."""
    if from_prometheus:
        _write_traffic(from_prometheus, days, file)
        return
    from servekit.bench.commands import Benchmark
    from servekit.bench.load.traffic_file import read_traffic
    from servekit.bench.report.text import print_summary
    from servekit.planning import text
    from servekit.planning.planner import Planner
    from servekit.supervisor.budget import Budget, parse_budget

    demands = [each._replace(images=each.images or images) for each in read_traffic(file)]
    budget = parse_budget(memory) if memory else Budget.of(None).size
    planner = Planner(
        budget,
        cores or available_cores(),
        1 + growth / 100,
        spare,
        price,
        other_load / 100,
        calibrate,
    )
    progress = partial(counter, description="Runs")
    benchmark = Benchmark(
        _RUNS, duration, WARM_UP_SECONDS, TIMEOUT_SECONDS, None, 1, None, None, progress
    )
    planned, folder = planner.run(Project(), demands, benchmark, prove, out, say)
    say(text.answer(planned))
    print_summary(text.lines(planned), planned.warnings, folder)
    if planned.impossible:
        raise UserError("\n".join(planned.impossible.values()))
    if planned.proofs and planned.proofs[-1].missed:
        raise UserError("No plan passed its proof. Stop other work here, or raise --growth.")


def _write_traffic(url: str, days: float, file: Path) -> None:
    from servekit.planning.prometheus import write_peak_traffic

    demands = write_peak_traffic(url, days, file)
    say(f"Wrote the peak rates of {counted(len(demands), 'model')} to {file}.")
    say(f"Next: fill in p99_ms and images, and run `servekit plan {file}`.")
