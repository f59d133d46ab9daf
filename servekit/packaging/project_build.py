"""`servekit archive`: building several of a project's models, and reporting on each."""

from functools import partial
from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.terminal import report_error, say, warn
from servekit.packaging.builder import build_archive
from servekit.packaging.spec.model_file import ModelFile, read_model_file
from servekit.packaging.weights.ocr_folder import is_ocr, with_weights_from
from servekit.packaging.weights.sources import HubRefused

DEFAULT_MODELS = ("resnet18", "ocr")


def build_models(project: Project, names: list[str], force: bool, ocr_weights: Path | None) -> bool:
    """Build the named models, or else the default ones. Returns whether all went well.

    A failure does not stop the other builds. If the hub refuses the weights of an `ocr` that was
    not asked for by name, that counts as no failure.
    """
    models = [_read(project, name, ocr_weights) for name in names or _defaults(project)]
    succeeded, ocr_was_refused = True, False
    for model in models:
        say(f"{model.name}:")
        try:
            _build(model, force, ocr_weights)
        except UserError as error:
            if isinstance(error, HubRefused) and model.name == "ocr":
                ocr_was_refused = True
                if not names:
                    say(f"  {error}")
                    continue
            report_error(error)
            succeeded = False
    if ocr_was_refused:
        _suggest_ocr_weights(project)
    return succeeded


def build_all(project: Project, force: bool, ocr_weights: Path | None) -> bool:
    """Build every model, and then list those that failed. Returns whether all went well."""
    if not (names := list(dict.fromkeys(project.model_names()))):
        raise project.no_models_error()
    failures: dict[str, str] = {}
    for name in names:
        say(f"{name}:")
        try:
            _build(_read(project, name, ocr_weights), force, ocr_weights)
        except Exception as error:  # whatever is wrong with one model, the others still build
            reason = str(error) if isinstance(error, UserError) else repr(error)
            report_error(reason)
            failures[name] = reason.partition("\n")[0].removesuffix(":")
    say(f"\n{len(names) - len(failures)} of {len(names)} archives are up to date.")
    for name, reason in failures.items():
        report_error(f"{name} was not built: {reason}")
    return not failures


def _read(project: Project, name: str, ocr_weights: Path | None) -> ModelFile:
    model = read_model_file(project, project.model_file(name))
    if ocr_weights and is_ocr(model):
        return with_weights_from(model, ocr_weights.expanduser(), warn)
    return model


def _build(model: ModelFile, force: bool, ocr_weights: Path | None) -> None:
    read = partial(_read, model.project, ocr_weights=ocr_weights)
    record = build_archive(model, lambda line: say(f"  {line}"), force, read)
    engines = ", ".join(dict.fromkeys(str(each.tuned) for each in record.networks.values()))
    path = model.project.archive_path(model.name)
    say(f"  {path}, version {record.version}, {engines or 'no network'}")
    for warning in record.warnings:
        warn(f"{model.name}: {warning}")


def _defaults(project: Project) -> list[str]:
    """The default models that the project still has, or else all of its models."""
    names = project.model_names()
    return [name for name in DEFAULT_MODELS if name in names] or names or list(DEFAULT_MODELS)


def _suggest_ocr_weights(project: Project) -> None:
    kept = "; the previous archive is kept" if (project.store / "ocr.mar").exists() else ""
    say(f"\nocr was not built, as the hub refused its weights{kept}. Next:")
    say("  make archive OCR_WEIGHTS=DIR   # from your own download (docs/ocr.md)")
    if (project.root / "scripts/ocr_test_weights.py").exists():
        say("  make archive OCR_WEIGHTS=test  # from the copy that the tests use")
