"""The commands that change a running server's models: deploy, rollback and undeploy."""

from pathlib import Path
from typing import Annotated

import typer

from servekit.cli.status import print_model
from servekit.common.project import Project
from servekit.common.terminal import say, warn

# An old version gets only the requests that name it, so this limit is seldom reached.
DRAIN_SECONDS = 600.0

Grace = Annotated[
    float, typer.Option(min=1, metavar="S", help="Seconds to wait for the old version to drain.")
]


def deploy(
    archive: Annotated[str, typer.Argument(metavar="ARCHIVE")],
    example: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A test request, in place of the archive's.")
    ] = None,
    grace: Grace = DRAIN_SECONDS,
    images: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Compare the versions on these, and not on the samples."),
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="Refuse a version that agrees less."),
    ] = None,
    canary: Annotated[
        float | None,
        typer.Option(
            min=0.1, max=99, metavar="PERCENT", help="First try it on this share of the traffic."
        ),
    ] = None,
    canary_seconds: Annotated[
        float, typer.Option(min=1, metavar="S", help="The longest that the canary may take.")
    ] = 600,
    shadow: Annotated[
        float | None,
        typer.Option(
            min=0.1,
            max=100,
            metavar="PERCENT",
            help="Compare the answers to copies of this share of the traffic.",
        ),
    ] = None,
    shadow_seconds: Annotated[
        float, typer.Option(min=1, metavar="S", help="How long the shadow runs.")
    ] = 60,
) -> None:
    """Replace a served model with a new archive, with no lost requests.

    ARCHIVE is a name, path, URL or STORE:FILE. Its answers are first compared with the live
    version's.
    """
    from servekit.deploy.checks import Checks
    from servekit.deploy.rollout import Rollout
    from servekit.server.archives.downloads import find_archive
    from servekit.server.monitoring.detail import model_detail
    from servekit.server.process import Server

    server = Server.running(Project())
    request = example.read_bytes() if example else None
    checks = Checks(
        say, warn, images, min_agreement, canary, canary_seconds, shadow, shadow_seconds
    )
    path = find_archive(server.project, archive, warn)
    deployed = Rollout(server, say, grace).deploy(path, request, checks)
    for warning in server.settings().warnings_for(deployed):
        warn(warning)
    print_model(model_detail(server, deployed.name))
    say(f"Deployed {deployed.name} {deployed.version}.")


def rollback(
    model: Annotated[str, typer.Argument(metavar="MODEL")], grace: Grace = DRAIN_SECONDS
) -> None:
    """Restore a model's previous version, with no lost requests."""
    from servekit.deploy.rollout import Rollout
    from servekit.server.monitoring.detail import model_detail
    from servekit.server.process import Server

    server = Server.running(Project())
    restored = Rollout(server, say, grace).roll_back(model)
    print_model(model_detail(server, model))
    say(f"Rolled back to {model} {restored.version}.")


def undeploy(
    model: Annotated[str, typer.Argument(metavar="MODEL")], grace: Grace = DRAIN_SECONDS
) -> None:
    """Remove a served model, once it has answered the requests that it has accepted.

    It stays removed after a restart, until it is deployed again.
    """
    from servekit.deploy.rollout import Rollout
    from servekit.server.process import Server

    Rollout(Server.running(Project()), say, grace).undeploy(model)
    say(f"Undeployed {model}.")
