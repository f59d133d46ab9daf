"""Measure ten int8 ResNet-18s an upload: as ten requests, as a pipeline, and on two rivals."""

import argparse
import random
import signal
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from loadtests.benchmarks.offline import describe
from loadtests.pipelines.models import write_models
from loadtests.pipelines.servers import Route, triton, workflow
from loadtests.private_project import PrivateProject
from servekit.bench.analysis.stats import mean_interval, paired_ratio
from servekit.common.archive import Archive
from servekit.common.input_files import image_files
from servekit.common.memory import memory_mib
from servekit.common.project import Project
from servekit.common.terminal import say
from servekit.server.archives.unpacking import unpack
from servekit.server.private import private_server

_BASELINE = "ten requests"
_RIVALS = {"Triton": triton, "TorchServe workflow": workflow}
_KINDS = ["different", "frozen"]
_PLANNED_RATE = 100  # uploads a second


def measure(
    project: PrivateProject, kind: str, names: list[str], given: argparse.Namespace
) -> None:
    archives = [Archive.read(project.archive_path(name)) for name in (kind, *names)]
    members = [unpack(project, project.archive_path(name), False) for name in names]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        server = stack.enter_context(private_server(project, archives))
        url = f"{server.state.inference_url}/predictions"
        routes = {
            _BASELINE: Route([f"{url}/{n}" for n in names]),
            "pipeline": Route([f"{url}/{kind}"]),
        }
        # The rivals share no layers, so a frozen backbone is the same work to them.
        for name, start in _RIVALS.items() if kind == "different" else ():
            routes[name] = stack.enter_context(start(members, project, scratch))
            routes[name].send(signal.SIGSTOP)
        for folder in (given.web, given.camera):
            files = [path.read_bytes() for path in image_files(folder)]
            rates: dict[str, list[float]] = {name: [] for name in routes}
            for _ in range(1 + given.rounds):  # the first warms up
                for name in random.sample(list(routes), len(routes)):
                    rates[name].append(routes[name].uploads_a_second(files, given.seconds))
            say(f"{kind}, on {folder}: uploads a second, and over {_BASELINE}")
            for name, each in rates.items():
                ratio = describe(paired_ratio(each[1:], rates[_BASELINE][1:]))
                say(f"  {name:<20} {describe(mean_interval(each[1:])):<24} {ratio}")
            workers = {m.name: m.workers[0].pid for m in server.client.status().models if m.workers}
            ours, one = (memory_mib([workers[name]]) for name in (kind, names[0]))
            say(f"  A worker holds {ours:.0f} MiB, and one model's holds {one:.0f}.")


def plan(project: PrivateProject, names: list[str], images: Path) -> None:
    rows = [f"{name},{_PLANNED_RATE},500" for name in names]
    (project.root / "traffic.csv").write_text("\n".join(["model,rate,p99_ms", *rows]))
    planned = project.run("plan", "traffic.csv", "--memory", "6G", "--images", images.resolve())
    say("".join(line for line in planned.stdout.splitlines() if " need" in line) or planned.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("web", type=Path, help="a folder of web photos")
    parser.add_argument("camera", type=Path, help="a folder of camera photos")
    parser.add_argument("calibration", type=Path, help="a folder of 40 or more other photos")
    parser.add_argument("--folder", type=Path, default=Path(".servekit/pipeline-benchmark"))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    given = parser.parse_args()
    project = PrivateProject.like(Project(), given.folder.resolve())
    for kind in given.kinds:
        names = write_models(project, kind, given.calibration.resolve())
        project.run("archive", *names, kind).check_returncode()
        measure(project, kind, names, given)
        say(f"For {_PLANNED_RATE} web photos a second, at a p99 of 500 ms:")
        plan(project, names, given.web)
        plan(project, [kind], given.web)


if __name__ == "__main__":
    main()
