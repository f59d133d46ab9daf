"""The `servekit` command."""

import atexit
import errno
import gc
import inspect
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import servekit
from servekit.cli import (
    archives,
    batch,
    benchmarks,
    deploying,
    planning,
    predict,
    serving,
    status,
    stream,
    tuning,
)
from servekit.common.errors import UserError
from servekit.common.files import DiskFull
from servekit.common.terminal import report_error, say


def new_app() -> typer.Typer:
    return typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = new_app()
for command in (
    archives.init,
    archives.copy_handler,
    archives.archive,
    archives.import_,
    archives.evaluate,
    serving.serve,
    status.status,
    status.logs,
    status.token,
    serving.stop,
    deploying.deploy,
    deploying.rollback,
    deploying.undeploy,
    predict.predict,
    batch.batch,
    stream.stream,
    benchmarks.bench,
    benchmarks.compare,
    tuning.tune,
    planning.plan,
):
    # Without short_help, the list of commands cuts each description to fit one line.
    first_paragraph = (inspect.getdoc(command) or "").partition("\n\n")[0]
    app.command(command.__name__.rstrip("_").replace("_", "-"), short_help=first_paragraph)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"servekit {servekit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Pack vision models into tuned TorchServe archives, serve them and measure them."""


def main() -> None:
    atexit.register(gc.freeze)  # or Python spends a second collecting torch's objects as it exits
    run(app, "servekit")


def run(program: typer.Typer, name: str) -> None:
    """Run a command line, printing a UserError or OSError as one line with no traceback."""
    # These signals act as Ctrl-C does, so no half-built archive or half-started server is left.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup sets it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        program(prog_name=name)
    except (UserError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = DiskFull(error.filename or f"a file in {Path.cwd()} or {tempfile.gettempdir()}")
        report_error(error)
        sys.exit(1)
