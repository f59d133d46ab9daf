"""The study's command line, which `make study ARGS="..."` runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar, get_args

import typer

from loadtests.study.catalog import SERVERS, STOCK
from loadtests.study.design import ModelName, Table
from servekit.bench.report.folder import REPORT_FILE
from servekit.cli.main import new_app, run
from servekit.common.errors import UserError
from servekit.common.terminal import say
from servekit.runtime.messages import quote, suggest

NameT = TypeVar("NameT", bound=str)

_ROUNDS = 10
_FULL_BURST, _FULL_ROUNDS = 1600, 20


def study(
    model: Annotated[ModelName, typer.Option(case_sensitive=False)] = "resnet18",
    tables: Annotated[
        str, typer.Option(metavar="LIST", help=f"Any of {', '.join(get_args(Table))}; or all.")
    ] = "as-is",
    contestants: Annotated[
        str, typer.Option(metavar="LIST", help=f"Any of {', '.join(SERVERS)}. Stock always runs.")
    ] = "all",
    images: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="With labels, accuracy is measured too. Default: crops of the samples.",
        ),
    ] = None,
    burst: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Images sent at once. Default: quick.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", min=2, help=f"Rounds to run.  [default: {_ROUNDS}]")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help=f"{_FULL_ROUNDS} bursts of {_FULL_BURST:,} images.")
    ] = False,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Time the model without its real weights.")
    ] = False,
    same_decoding: Annotated[
        bool, typer.Option("--same-decoding", help="Give the rivals servekit's decoding too.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: a folder in results/.")
    ] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Set aside what was measured, and start again.")
    ] = False,
) -> None:
    """Measure every way to serve a model, side by side."""
    if full and (burst or rounds):
        raise typer.BadParameter(
            "it sets --burst and --rounds; leave them out", param_hint="--full"
        )
    chosen_tables = _parse_names(tables, get_args(Table), "--tables")
    servers = _parse_names(f"{contestants},{STOCK}", list(SERVERS), "--contestants")
    # These import matplotlib and torch, which --help and a wrong option should not wait for.
    from loadtests.study.report import markdown
    from loadtests.study.study import Study

    plan = Study(
        model=model,
        tables=chosen_tables,
        servers=servers,
        images=images,
        burst=_FULL_BURST if full else burst,
        rounds=_FULL_ROUNDS if full else rounds or _ROUNDS,
        random_weights=random_weights,
        same_decoding=same_decoding,
    )
    store, results = plan.run(out, restart)
    say(markdown(store.info, results))
    say(f"Saved: {store.folder / REPORT_FILE}")
    absent = [pair for table in results for pair in table.absent.items()]
    if failed := {spec.name for spec, record in absent if record.failed or spec.key == STOCK}:
        raise UserError(f"No figures for {'; '.join(sorted(failed))}. The reasons are above.")


def _parse_names(written: str, known: Sequence[NameT], option: str) -> list[NameT]:
    names = written.lower().replace(",", " ").split() or [""]
    for name in names:
        if name not in (*known, "all"):
            raise typer.BadParameter(
                f"there is no {quote(name)}. {suggest(name, known)}", param_hint=option
            )
    return [name for name in known if name in names or "all" in names]


if __name__ == "__main__":
    (app := new_app()).command()(study)
    run(app, "python -m loadtests.study")
