"""The predict command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from servekit.cli.output import report_error, say, warn
from servekit.project import Project
from servekit.server.client import Refused
from servekit.server.process import Server


def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="NAME=VALUE", help="Such as top_k=3; repeatable."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each reply as a line of JSON.")
    ] = False,
) -> None:
    """Send files to this folder's server, and print the answers."""
    if not all("=" in each for each in option or []):
        raise typer.BadParameter("write it as NAME=VALUE, such as top_k=3", param_hint="--option")
    options = dict(each.split("=", 1) for each in option or [])
    server = Server.running(Project())
    record = server.model(model).record
    for warning in record.warnings if record else []:
        warn(warning)

    failed = False
    for file in files:
        try:
            reply = server.client.predict(model, file.read_bytes(), options)
        except (Refused, OSError) as error:
            report_error(f"{file}: {getattr(error, 'strerror', error)}")
            failed = True
            continue
        say(json.dumps(reply) if as_json else f"{file}\n{_readable(reply)}")
    if failed:
        raise typer.Exit(1)


def _readable(reply: Any) -> str:
    try:
        lines = [f"{each['score']:6.1%}  {each['label']}" for each in reply["predictions"]]
    except (LookupError, TypeError, ValueError):  # a handler with a reply of its own
        lines = json.dumps(reply, indent=2, ensure_ascii=False).splitlines()
    return "\n".join(f"  {line}" for line in lines)
