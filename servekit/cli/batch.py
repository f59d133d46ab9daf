"""The batch command."""

import re
from pathlib import Path
from typing import Annotated

import typer

from servekit.cli.options import FormatOption, ModelOptions, parse_pairs, with_format
from servekit.common.project import Project
from servekit.common.terminal import say, warn

_MAX_FILES_NAMED = 5


def batch(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="A line of JSON an input, or a row if FILE ends in .parquet."
        ),
    ],
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Do part I of N, counting from 0.")
    ] = "0/1",
    option: ModelOptions = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Worker processes.  [default: one a core]"),
    ] = None,
    documents: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a file in --format for each input.")
    ] = None,
    file_format: FormatOption = None,
    fail_on_error: Annotated[
        bool, typer.Option("--fail-on-error", help="Exit 1 if any input has an error.")
    ] = False,
) -> None:
    """Run an archive over many files, with no server.

    SOURCE is a folder, a glob, a list of paths or a URL. After an interruption, run the same
    command to resume.
    """
    from servekit.offline.batch.job import run_batch

    options = with_format(parse_pairs(option), file_format, documents, "--documents")
    part = _parse_shard(shard)
    summary = run_batch(Project(), model, sources, out, part, options, workers, documents)
    with_warnings = f", {len(summary.warnings):,} with warnings" if summary.warnings else ""
    say(f"{out}: {summary.results:,} results, {summary.errors.total():,} errors{with_warnings}")
    if summary.errors:
        say("Errors: " + ", ".join(f"{n:,} {kind}" for kind, n in summary.errors.most_common()))
    for warning in summary.warnings[:_MAX_FILES_NAMED]:
        warn(warning)
    if (unnamed := len(summary.warnings) - _MAX_FILES_NAMED) > 0:
        warn(f'Other files with warnings: {unnamed:,}. Search {out} for "warnings".')
    if summary.skipped:
        say(f"Files skipped for having no image or PDF extension: {summary.skipped:,}")
    if fail_on_error and summary.errors:
        raise typer.Exit(1)


def _parse_shard(written: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", written)
    if not found or int(found[1]) >= int(found[2]):
        advice = "write I/N with I from 0 to N-1: four shards are 0/4, 1/4, 2/4 and 3/4"
        raise typer.BadParameter(advice, param_hint="--shard")
    return int(found[1]), int(found[2])
