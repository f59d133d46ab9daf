"""The commands that run the server: serve, status, logs, token and stop."""

import signal
import time
from contextlib import suppress
from typing import Annotated

import typer

from servekit.archive import Archive
from servekit.errors import UserError
from servekit.project import Project
from servekit.runtime.record import Record, listed
from servekit.server.activity import Activity, read_activity
from servekit.server.health import ModelHealth, check_model
from servekit.server.logs import Logs
from servekit.server.process import Server
from servekit.server.readiness import wait_until_ready
from servekit.server.settings import Settings
from servekit.terminal import say, warn


def serve(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL...]")] = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65533, metavar="N", help="Use N, N+1 and N+2.  [default: 8080]"),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The inference address. Beyond loopback, it needs a token.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once ready, and leave it running.")
    ] = False,
) -> None:
    """Serve archives, by name or path (default: all of model_store/)."""
    project = Project()
    settings = Settings.read(project.config, port, host)
    archives = _archives_to_serve(project, models or [])
    for archive in archives:
        if archive.record:
            _warn_of_misfits(archive.record, settings)
    server = Server.start(project, archives, settings)
    leave_running = False
    try:
        say(f"Starting TorchServe with {', '.join(archive.name for archive in archives)}")
        wait_until_ready(server)
        for archive in archives:
            _print_model(check_model(server, archive.name))
        token = " Requests need the token that `servekit token` prints." * settings.needs_token
        how_to_stop = "`servekit stop`" if detach else "Ctrl-C"
        say(f"Ready at {server.state.inference_url}.{token} Stop it with {how_to_stop}.")
        leave_running = detach
        if not detach:
            _stay_in_foreground(server)
    finally:
        if not leave_running:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut this short
            server.stop()


def _warn_of_misfits(record: Record, settings: Settings) -> None:
    if record.limits.request_mib * 2**20 > settings.max_request_size:
        warn(
            f"{record.name} takes {record.limits.request_mib:g} MiB a request, but TorchServe "
            "will refuse less. Raise max_request_size in config.properties."
        )
    if record.tuned_for and record.tuned_for != (here := settings.machine()):
        warn(
            f"{record.name} was tuned for other hardware: {record.tuned_for}, and this machine has "
            f"{here}. Run `servekit tune {record.name}` here, or remove tunedFor from its YAML."
        )


def _archives_to_serve(project: Project, models: list[str]) -> list[Archive]:
    paths = [project.archive_path(model) for model in models] or project.archive_paths()
    if not paths:
        raise UserError(f"There are no archives in {project.store}/. Run `servekit archive`.")
    archives: dict[str, Archive] = {}
    for archive in map(Archive.read, paths):
        if (other := archives.setdefault(archive.name, archive)).path != archive.path:
            raise UserError(f"{other.path} and {archive.path} both hold {archive.name}. Serve one.")
    return list(archives.values())


def _stay_in_foreground(server: Server) -> None:
    try:
        while server.is_alive():
            time.sleep(0.25)
    except KeyboardInterrupt:
        return
    if not server.was_stopped():
        raise UserError("TorchServe ended unexpectedly. See `servekit logs`.")


def status(
    ready: Annotated[
        bool, typer.Option("--ready", help="Exit 1 unless every model answers a prediction.")
    ] = False,
) -> None:
    """Show this folder's server and its models."""
    server = Server.running(Project())
    state = server.state
    say(f"TorchServe is running (process {state.pid})")
    say(f"  inference   {state.inference_url}")
    say(f"  management  {state.management_url}")
    say(f"  metrics     {state.metrics_url}/metrics")
    models = [check_model(server, name, predict=ready) for name in state.models]
    metrics = ""
    with suppress(UserError):  # config.properties may switch that API off
        metrics = server.client.metrics()
    for model in models:
        _print_model(model)
        if model.signature:
            say(f"  inputs      {listed(model.signature.inputs)}")
            say(f"  outputs     {listed(model.signature.outputs)}")
        if activity := read_activity(metrics, model.name, model.version):
            _print_activity(activity)
    if ready and any(model.problem for model in models):
        raise UserError("The server is not ready. See `servekit logs`.")


def _print_model(model: ModelHealth) -> None:
    say(f"{model.name} (version {model.version}): {model.problem or 'ready'}")
    threads = f", {model.threads} thread{'s' * (model.threads > 1)} each" if model.threads else ""
    say(f"  workers     {model.ready_workers} of {model.workers} ready{threads}")
    say(f"  batches     up to {model.batch_size} requests, waiting up to {model.batch_delay} ms")
    say(f"  queue       {model.queued} of {model.queue_size}")
    for name, description in model.networks.items():
        say(f"  {name:<11} {description}")
    for warning in model.warnings:
        say(f"  warning     {warning}")


def _print_activity(done: Activity) -> None:
    size = f"{done.requests / done.batches:.1f} a batch"
    say(f"  served      requests {done.requests:,}, batches {done.batches:,}, so {size}")
    stages = ", ".join(f"{stage} {ms:.1f}" for stage, ms in done.stage_ms.items())
    say(f"  ms a batch  {stages}")
    if done.engine_batches:
        counts = f"calls {done.engine_calls:,}, batches {done.engine_batches:,}"
        say(f"  engine      {counts}, busy for {done.engine_busy_seconds:,.1f} s")
    errors = ", ".join(f"{count:,} {kind}" for kind, count in done.errors.items())
    say(f"  errors      {errors or 'none'}")


def logs(
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many to show.")] = 50,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
) -> None:
    """Print the end of the server's log, workers' tracebacks included."""
    log = Logs(Project())
    if not log.main.exists():
        raise UserError("There is no log: no server has run from this folder.")
    for line in log.tail(lines):
        say(line)
    for line in log.follow() if follow else ():
        say(line)


def token() -> None:
    """Print the inference token, for the header `Authorization: Bearer TOKEN`."""
    key = Server.running(Project()).token("inference")
    if key is None:
        raise UserError("This server needs no token: it listens on loopback only.")
    say(key)


def stop() -> None:
    """Stop this folder's server and its workers."""
    server = Server.find(Project())
    if server is None:
        say("No server is running from this folder.")
        return
    server.stop()
    say("Stopped.")
