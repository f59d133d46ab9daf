"""Commands that make and score archives: init, copy-handler, archive, import and evaluate."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.terminal import progress, say, table, warn


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Start a project in a new folder.

    The folder gets models, config.properties and sample images.
    """
    from servekit.packaging.scaffold import create_project

    create_project(folder)
    say(f"Created {folder}. Next:")
    say(f"  cd {shlex.quote(str(folder))} && servekit archive && servekit serve")


def copy_handler(name: Annotated[str, typer.Argument(metavar="NAME")]) -> None:
    """Write a built-in handler into handlers/, to change it."""
    from servekit.packaging import scaffold

    say(f"Wrote {scaffold.copy_handler(Project(), name)}.")
    say(f"Every model with `handler: {name}` now builds with this copy. Rename it to avoid that.")


def archive(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL...]")] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Build every YAML in models/, and list the failures.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Build even if nothing changed.")] = False,
    ocr_weights: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Take ocr's detector and recogniser from this folder."),
    ] = None,
) -> None:
    """Build each model's archive from its YAML.

    models/MODEL.yaml becomes model_store/MODEL.mar. The default models are resnet18 and ocr.
    """
    from servekit.packaging.project_build import build_all, build_models

    if every and models:
        raise UserError("--all builds every model. Remove it, or the models' names.")
    if every:
        succeeded = build_all(Project(), force, ocr_weights)
    else:
        succeeded = build_models(Project(), models or [], force, ocr_weights)
    if not succeeded:
        raise typer.Exit(1)


def import_(
    old: Annotated[Path, typer.Argument(metavar="OLD.mar")],
    name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The new model's. Default: the old one's.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="To compare on. Default: the samples.")
    ] = None,
) -> None:
    """Turn an archive for TorchServe's stock handlers into a model of this project.

    It writes models/NAME.yaml and weights/NAME/, builds the model, and compares its answers with
    the old archive's. That runs the old archive's code.
    """
    from servekit.importing.importer import import_archive

    if not import_archive(Project(), old, name, images):
        raise typer.Exit(1)


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
) -> None:
    """Measure an archive's accuracy on labelled files.

    A classifier or an embedder is scored on class subfolders or DIR/labels.tsv, a detector on COCO
    or YOLO boxes, and OCR on files with their true text in a .txt, or table in a .csv.
    """
    from servekit.common.loaded_archive import LoadedArchive
    from servekit.server.archives.selection import archive_to_run
    from servekit.tasks.registry import task_of

    with LoadedArchive(archive_to_run(Project(), model, warn, may_differ=True).path) as loaded:
        for warning in loaded.record.warnings:
            warn(warning)
        task = task_of(loaded.record, handler=loaded.pipeline.handler)
        result = task.evaluate(loaded, folder, partial(progress, description="Evaluating"))
        engines = ", ".join(dict.fromkeys(map(str, loaded.pipeline.handler.networks.values())))
    say(f"{loaded.record.name} ({engines}), {result.count} images")
    for metric, score in result.scores.items():
        say(f"  {metric}: {score.describe(result.number_format)}")
    for line in table(result.table) if result.table else ():
        say(f"  {line}")
    for warning in result.warnings:
        warn(warning)
    for path, reason in result.failures.items():
        warn(f"{path} counts as wrong: {reason}")
