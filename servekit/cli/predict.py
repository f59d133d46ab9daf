"""The predict command."""

import json
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from servekit.cli.options import FormatOption, ModelOptions, parse_pairs, with_format
from servekit.common.project import Project
from servekit.common.terminal import report_error, say, warn


def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    option: ModelOptions = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each reply as a line of JSON.")
    ] = False,
    draw: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Write pictures of the results, such as boxes, or a clip's frames."
        ),
    ] = None,
    file_format: FormatOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a file in --format for each input.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each table that OCR finds as CSV.")
    ] = None,
) -> None:
    """Send files to this folder's server, and print the answers."""
    from servekit.offline.served_model import ServedModel
    from servekit.server.client import Refused
    from servekit.tasks.frames import frames_in

    options = with_format(parse_pairs(option), file_format, out, "--out")
    served = ServedModel(Project(), model, options | {"tables": "true"} if csv else options, files)
    if out:
        served.check_documents(out)
    for warning in served.warnings:
        warn(warning)
    failed = False
    for file in files:
        try:
            prediction = served.predict(file, will_draw=bool(draw))
        except (Refused, OSError) as error:
            report_error(f"{file}: {getattr(error, 'strerror', error)}")
            failed = True
            continue
        described = [] if out else prediction.task.describe(prediction.reply)
        count = len(frames_in(prediction.reply))
        title = f"{file} (frames read: {count:,})" if count else str(file)
        lines = [title, *(f"  {line}" for line in described)]
        say(json.dumps(prediction.reply) if as_json else "\n".join(lines))
        for warning in prediction.warnings:
            warn(warning)
        for path in chain(
            served.draw(prediction, draw) if draw else (),
            served.save_document(prediction, out) if out else (),
            served.save_tables(prediction, csv) if csv else (),
        ):
            if not as_json:
                say(f"  -> {path}")
    if failed:
        raise typer.Exit(1)
