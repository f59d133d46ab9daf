"""`servekit init` and `copy-handler`: writing out the files that the wheel carries."""

import shutil
from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.project import Project, built_in_handlers, handlers_in, starter_folder
from servekit.common.samples import write_samples
from servekit.runtime.messages import suggest

_STARTER_NAMES = ("config.properties", "models", "loadtests/locustfile.py")

_MAKEFILE = """\
SERVEKIT ?= servekit
MODELS ?=
PORT ?=
MODEL ?= $(or $(firstword $(MODELS)),resnet18)
ARGS ?=
OCR_WEIGHTS ?=

.PHONY: archive serve stop loadtest tune

archive:
\t$(SERVEKIT) archive $(if $(OCR_WEIGHTS),--ocr-weights "$(OCR_WEIGHTS)") $(MODELS)

serve:
\t$(SERVEKIT) serve --detach $(if $(PORT),--port $(PORT)) $(MODELS)

stop:
\t$(SERVEKIT) stop

loadtest:
\t$(SERVEKIT) bench $(MODEL) $(ARGS)

tune:
\t$(SERVEKIT) tune $(MODEL) $(ARGS)
"""
_GITIGNORE = ".servekit/\nmodel_store/\nsamples/\nresults/\nlogs/\nkey_file.json\n__pycache__/\n"


def create_project(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new or an empty folder.")
    taken = [name for name in (*_STARTER_NAMES, "Makefile") if (folder / name).exists()]
    if taken:
        raise UserError(
            f"{folder} already has {', '.join(taken)}, so nothing was written. Name a new or an "
            "empty folder."
        )
    (folder / "handlers").mkdir(parents=True, exist_ok=True)
    for name in _STARTER_NAMES:
        _copy(starter_folder() / name, folder / name)
    (folder / "Makefile").write_text(_MAKEFILE)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text(_GITIGNORE)
    write_samples(folder / "samples")


def copy_handler(project: Project, name: str) -> Path:
    """Write a built-in handler into the project's handlers/, and return the copy's path."""
    if not project.model_files():
        raise project.no_models_error()
    built_in = built_in_handlers()
    if name not in built_in:
        raise UserError(f"There is no built-in handler {name!r}. {suggest(name, sorted(built_in))}")
    copy = handlers_in(project.handlers).get(name, project.handlers / built_in[name].name)
    if copy.exists():
        raise UserError(f"{copy} exists, so nothing was written. Move it away first.")
    _copy(built_in[name], copy)
    return copy


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copyfile(source, target)
