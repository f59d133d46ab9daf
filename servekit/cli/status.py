"""The commands that look at the server: status, logs and token."""

from collections import Counter
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.terminal import say, table
from servekit.runtime.messages import listed
from servekit.runtime.record import describe_specs

if TYPE_CHECKING:
    from servekit.front.reports import ModelStatus, ServerStatus
    from servekit.server.monitoring.activity import Activity
    from servekit.server.monitoring.detail import ModelDetail
    from servekit.server.process import Server

_COLUMNS = ("model", "state", "workers", "MiB", "req/s", "p50 ms", "p99 ms", "refused", "restarts")


def status(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]")] = None,
    ready: Annotated[
        bool, typer.Option("--ready", help="Exit 1 unless every model, or MODEL, can answer.")
    ] = False,
) -> None:
    """Show this folder's server with a line for each model, or one MODEL in detail."""
    from servekit.server.process import Server

    server = Server.running(Project())
    if ready and server.is_stopping():
        raise UserError("The server is stopping, so it is not ready.")
    state, now = server.state, server.client.status()
    is_stopping = now.is_stopping or server.is_stopping()
    if model:
        _print_detail(server, model, now)
    else:
        say(f"TorchServe is {'stopping' if is_stopping else 'running'} (process {state.pid})")
        say(f"  inference   {state.inference_url}")
        say(f"  management  {state.management_url}")
        say(f"  metrics     {state.metrics_url}/metrics")
        say("\n".join(table([_COLUMNS, *map(_row, now.defaults.values())], left=2)))
        print_summary(server, now)
    for each in now.models:
        if not each.is_default and model in (None, each.name):
            say(_other_version(server, each))
    asked = [each for each in now.defaults.values() if model in (None, each.name)]
    unserved = {} if model else server.unserved()
    for error in unserved.values():
        say(f"Not served: {error}")
    if ready and (is_stopping or unserved or not all(each.can_answer for each in asked)):
        raise UserError("The server is not ready. See `servekit logs`.")


def print_summary(server: "Server", now: "ServerStatus") -> None:
    """Print the fleet's totals, its failures, and its models' warnings."""
    states = Counter(each.state.value for each in now.defaults.values())
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    memory = f"{now.used_bytes >> 20:,} of {now.budget_bytes >> 20:,} MiB"
    say(f"Models: {counts or 'none'}. Memory: {memory}.")
    for each in now.defaults.values():
        if each.failure:
            say(each.failure)
    warned: dict[str, list[str]] = {}
    for name, archive in server.state.models.items():
        for warning in archive.record.warnings if archive.record and name in now.defaults else ():
            warned.setdefault(warning, []).append(name)
    for warning, names in warned.items():
        say(f"{listed(names)}: {warning}")


def _other_version(server: "Server", model: "ModelStatus") -> str:
    from servekit.deploy.state import DeployState

    title, deploys = f"{model.name} {model.version}", DeployState(server)
    if deploys.candidate(model.name) != model.version:
        return f"{title} is still loaded, for requests that name it. The next deploy removes it."
    if process := deploys.changing_process():
        return f"{title} is being tried by a deploy (process {process})."
    return (
        f"{title} was left loaded by an interrupted deploy or canary, and gets no traffic. Deploy "
        f"it again, or remove it with `servekit rollback {model.name}`."
    )


def _row(model: "ModelStatus") -> tuple[str, ...]:
    return (
        model.name,
        "overloaded" if model.is_overloaded and model.ready_workers else model.state.value,
        str(model.ready_workers),
        f"{sum(each.bytes for each in model.workers) >> 20:,}",
        f"{model.rate:,.1f}",
        _milliseconds(model.p50),
        _milliseconds(model.p99),
        f"{sum(model.refusals.values()):,}",
        f"{model.restarts:,}",
    )


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:,.1f}"


def _print_detail(server: "Server", name: str, now: "ServerStatus") -> None:
    from servekit.server.monitoring.detail import model_activity, model_detail

    print_model(detail := model_detail(server, name, now))
    model = detail.status
    if detail.signature:
        say(f"  inputs      {describe_specs(detail.signature.inputs)}")
        say(f"  outputs     {describe_specs(detail.signature.outputs)}")
    if now.budget_bytes:
        say(f"  memory      {sum(each.bytes for each in model.workers) >> 20:,} MiB")
        latency = f"p50 {_milliseconds(model.p50)} ms, p99 {_milliseconds(model.p99)} ms"
        say(f"  lately      {model.rate:,.1f} requests a second, {latency}")
        refusals = ", ".join(f"{count:,} {reason}" for reason, count in model.refusals.items())
        say(f"  refusals    {refusals or 'none'}")
        say(f"  restarts    {model.restarts:,}")
        say(f"  wakes       {model.wakes:,}")
    if activity := model_activity(server, model):
        _print_activity(activity)


def print_model(detail: "ModelDetail") -> None:
    model = detail.status
    condition = f"{model.state}, but overloaded" if model.is_overloaded else model.state.value
    say(f"{model.name} (version {model.version}): {condition}")
    if model.failure:
        say(f"  cause       {model.failure}")
    noun = "thread" if detail.threads == 1 else "threads"
    threads = f", {detail.threads} {noun} each" if detail.threads else ""
    most = f" (up to {model.limit})" if model.limit > model.target else ""
    say(f"  workers     {model.ready_workers} of {model.target} ready{most}{threads}")
    say(f"  batches     up to {model.batch_size} requests, waiting up to {model.batch_delay} ms")
    say(f"  queue       {model.queued} of {model.queue_size}")
    for name, description in detail.networks.items():
        say(f"  {name:<11} {description}")
    for warning in detail.warnings:
        say(f"  warning     {warning}")


def _print_activity(done: "Activity") -> None:
    size = f"{done.requests / done.batches:.1f} a batch"
    say(f"  served      requests {done.requests:,}, batches {done.batches:,}, so {size}")
    stages = ", ".join(f"{stage} {ms:.1f}" for stage, ms in done.stage_ms.items())
    say(f"  ms a batch  {stages}")
    for name, (runs, seconds) in done.steps.items():
        each = f", {1000 * seconds / runs:,.1f} ms each" if runs else ""
        say(f"  step        {name}: {runs:,} runs{each}")
    if done.engine_batches:
        counts = f"calls {done.engine_calls:,}, batches {done.engine_batches:,}"
        say(f"  engine      {counts}, busy for {done.engine_busy_seconds:,.1f} s")
    for title, tally in done.answers.items():
        commonest = Counter(tally).most_common(5)
        commonest.sort(key=lambda each: each[0] == "(other)")
        say(f"  {title:<11} {', '.join(f'{count:,} {name}' for name, count in commonest)}")
    if total := max(done.scores.values(), default=0):
        low, high = done.scores[0.5] / total, 1 - done.scores[0.9] / total
        middle = 1 - low - high
        say(f"  best score  {low:.0%} up to 0.5, {middle:.0%} up to 0.9, {high:.0%} over 0.9")
    errors = ", ".join(f"{count:,} {kind}" for kind, count in done.errors.items())
    say(f"  errors      {errors or 'none'}")


def logs(
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, help="How many lines to show.")
    ] = 50,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines.")
    ] = False,
) -> None:
    """Print the end of the server's log, workers' tracebacks included."""
    from servekit.server.monitoring.logs import Logs

    log = Logs(Project())
    if not log.main.exists():
        raise UserError("There is no log: no server has run from this folder.")
    for line in chain(log.tail(lines), log.from_now().follow() if follow else ()):
        say(line)


def token(
    management: Annotated[
        bool, typer.Option("--management", help="Print the management API's token instead.")
    ] = False,
) -> None:
    """Print the inference token, for the header `Authorization: Bearer TOKEN`."""
    from servekit.server.process import Server

    key = Server.running(Project()).token("management" if management else "inference")
    if key is None:
        raise UserError("This server needs no token: it is on loopback, or was given --no-token.")
    say(key)
