"""The commands that make and judge archives: init, archive and evaluate."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from servekit.cli.output import progress, report_error, say, warn
from servekit.errors import UserError
from servekit.project import Project

DEFAULT_MODELS = ("resnet18",)


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Start a project: models, handlers, config.properties and sample images."""
    from servekit.build.scaffold import create_project

    create_project(folder)
    say(f"Created {folder}. Next:")
    say(f"  cd {shlex.quote(str(folder))} && servekit archive && servekit serve")


def archive(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL...]")] = None,
    force: Annotated[bool, typer.Option("--force", help="Build even if nothing changed.")] = False,
) -> None:
    """Build model_store/MODEL.mar from models/MODEL.yaml (default: resnet18)."""
    from servekit.build.builder import build_archive
    from servekit.build.model_file import read_model_file

    project = Project()
    files = [read_model_file(project, project.model_file(m)) for m in models or _defaults(project)]
    failed = False
    for file in files:
        say(f"{file.name}:")
        try:
            record = build_archive(file, lambda line: say(f"  {line}"), force)
        except UserError as error:
            report_error(error)
            failed = True
            continue
        engines = ", ".join(dict.fromkeys(str(each.tuned) for each in record.networks.values()))
        path = project.archive_path(file.name)
        say(f"  {path}, version {record.version}, {engines or 'no network'}")
        for warning in record.warnings:
            warn(f"{file.name}: {warning}")
    if failed:
        raise typer.Exit(1)


def _defaults(project: Project) -> list[str]:
    """A project that has removed the default models means its own."""
    names = [file.stem for file in project.model_files()]
    return [name for name in DEFAULT_MODELS if name in names] or names or list(DEFAULT_MODELS)


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
) -> None:
    """Score a built archive on class subfolders, or on the files in DIR/labels.tsv."""
    from servekit.offline.evaluate import evaluate_classifier
    from servekit.offline.model import Model

    with Model(Project().archive_path(model)) as loaded:
        for warning in loaded.record.warnings:
            warn(warning)
        result = evaluate_classifier(loaded, folder, partial(progress, description="Evaluating"))
        engines = ", ".join(dict.fromkeys(map(str, loaded.pipeline.handler.networks.values())))
    say(f"{loaded.record.name} ({engines}), {result.count} images")
    for name, estimate in result.scores.items():
        say(f"  {name}: {estimate.as_percent()}")
    for path, reason in result.failures.items():
        warn(f"{path} counts as wrong: {reason}")
