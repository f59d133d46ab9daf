"""The commands that start and stop the server."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from servekit.cli.status import print_model, print_summary
from servekit.common.project import Project
from servekit.common.terminal import report_error, say

if TYPE_CHECKING:
    from servekit.server.process import Server

GRACE_SECONDS = 30.0

Grace = Annotated[
    float, typer.Option(min=0, metavar="S", help="Seconds that a stop waits for requests.")
]


def serve(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL...]")] = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65533, metavar="N", help="Use N, N+1 and N+2.  [default: 8080]"),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(metavar="H", help="The inference address. Beyond loopback, it needs a token."),
    ] = None,
    management_host: Annotated[
        str | None, typer.Option(metavar="H", help="The management address, with the same rule.")
    ] = None,
    metrics_host: Annotated[
        str | None, typer.Option(metavar="H", help="The metrics address, which has no token.")
    ] = None,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Check no token, even beyond loopback.")
    ] = False,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate's RSA key.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The whole server's budget, such as 3G. Quiet models sleep to keep it.  "
            "[default: 75% of the machine or container]",
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once ready, and leave the server running.")
    ] = False,
    allow_deploy: Annotated[
        bool, typer.Option("--allow-deploy", help="Let `deploy` and `rollback` change models.")
    ] = False,
    forget_deploys: Annotated[
        bool, typer.Option("--forget-deploys", help="Discard the deploy history.")
    ] = False,
    grace: Grace = GRACE_SECONDS,
    show_log: Annotated[
        bool, typer.Option("--show-log", help="In the foreground, print the server's log too.")
    ] = False,
) -> None:
    """Start TorchServe, and wait until every model answers.

    MODEL is a name, path, URL or STORE:FILE. The default is every archive in model_store/, and
    those that stores.yaml lists.
    """
    from servekit.server.start_lock import StartLock

    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("give --tls-cert and --tls-key together")
    with ExitStack() as stack:
        # Before the slow imports, so that a `stop` that follows at once finds this start.
        lock = stack.enter_context(closing(StartLock(project := Project())))
        from servekit.server.config.access import Access
        from servekit.server.config.settings import Settings
        from servekit.server.lifecycle import run_in_foreground, starting
        from servekit.supervisor.budget import Budget

        hosts = {"inference": host, "management": management_host, "metrics": metrics_host}
        given = {listener: each for listener, each in hosts.items() if each}
        access = Access(given, no_token, allow_deploy, tls_cert, tls_key)
        settings = Settings.read(project.config, port, access)
        settings.budget = Budget.of(memory)
        start = starting(project, models or [], settings, allow_deploy, forget_deploys, lock)
        server, errors = stack.enter_context(start)
        _print_models(server)
        if errors:
            report_error(f"{errors}\nThe other models are being served, and these are tried again.")
        ready = f"Ready at {server.state.inference_url}."
        if server.state.needs_token:
            ready += " Requests need the token that `servekit token` prints."
        if not detach:
            run_in_foreground(server, f"{ready} Stop it with Ctrl-C.", grace, show_log)
    if detach:
        say(f"{ready} Stop it with `servekit stop`.")
        raise typer.Exit(1 if errors else 0)


def _print_models(server: "Server") -> None:
    from servekit.server.monitoring.detail import model_detail
    from servekit.server.staging import SMALL_FLEET

    status = server.client.status()
    for name in server.state.models if len(server.state.models) <= SMALL_FLEET else ():
        print_model(model_detail(server, name, status))
    print_summary(server, status)
    say(f"Try the models at {server.state.inference_url}/ui")


def stop(grace: Grace = GRACE_SECONDS) -> None:
    """Stop this folder's server, after its requests have finished.

    `status --ready` fails from the moment that the stop begins.
    """
    from servekit.server.lifecycle import stop_gracefully
    from servekit.server.process import Server
    from servekit.server.start_lock import call_off_start

    was_starting = call_off_start(Project())
    if server := Server.find(Project()):
        stop_gracefully(server, grace)
    say("Stopped." if server or was_starting else "No server is running from this folder.")
