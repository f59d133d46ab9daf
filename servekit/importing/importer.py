"""The steps of `servekit import`: write the model's files, build it, and compare the answers."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from servekit.bench.load.payloads import choose_files
from servekit.common.archive import NAME_PATTERN, Archive
from servekit.common.errors import UserError
from servekit.common.input_files import IMAGE_SUFFIXES
from servekit.common.project import Project
from servekit.common.samples import PHOTO_FILES, sample
from servekit.common.terminal import say, warn
from servekit.importing import model_files
from servekit.importing.comparison import compare
from servekit.importing.old_archive import OldArchive
from servekit.packaging.builder import build_archive
from servekit.packaging.spec.model_file import read_model_file
from servekit.runtime.messages import listed, quote
from servekit.server.config.settings import Settings

_MOST_IMAGES = 100
_MIN_AGREEMENT, _MAX_GAP = 0.9, 0.1


def import_archive(project: Project, path: Path, name: str | None, images: Path | None) -> bool:
    """Returns whether the model is ready to serve."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    archive = Archive.read(path)
    if archive.record:
        raise UserError(f"{path} was built by servekit, so it needs no import. Serve it as it is.")
    name, configured = name or archive.name, Settings.read(project.config).of_archive(archive)
    folder, yaml = project.root / "weights" / name, project.root / "models" / f"{name}.yaml"
    _check_unused(project, name, folder)
    examples = _read_examples(images)
    with tempfile.TemporaryDirectory(prefix="servekit-import-") as temp:
        archive.extract(Path(temp))
        old = OldArchive(Path(temp), configured)
        folder.mkdir(parents=True)
        try:
            if not old.handler:
                draft = model_files.draft_model(old, name, project, folder)
                model_files.write_yaml(folder / yaml.name, draft)
                say("\n".join(_what_is_left(old, name, folder)))
                return False
            say(f"Converting {path}, which runs its code")
            model_files.write_yaml(yaml, model_files.stock_model(old, project, folder))
        except BaseException:
            shutil.rmtree(folder)
            raise
        say(f"Wrote {yaml} and {folder}/")
        if unused := old.unused_keys():
            warn(f"These settings have no key in servekit, and are left out: {listed(unused, 10)}")
    build_archive(read_model_file(project, yaml), lambda line: say(f"  {line}"))
    agrees = _compare(project, archive, name, examples)
    say("\n".join(_next_steps(name, path, yaml, archive.name)))
    return agrees


def _check_unused(project: Project, name: str, folder: Path) -> None:
    if not re.fullmatch(NAME_PATTERN, name) or ".." in f"{name}.mar":
        raise UserError(f"{quote(name)} is not a model's name. Use letters, digits, '_' and '-'.")
    own = [each for each in project.model_files() if each.stem == name]
    for taken in filter(Path.exists, [*own, folder, project.store / f"{name}.mar"]):
        raise UserError(f"{taken} exists, so nothing was written. Move it, or give another --name.")


def _read_examples(images: Path | None) -> dict[str, bytes]:
    if images is None:
        return {name: sample(name) for name in PHOTO_FILES}
    paths = list(choose_files(images, IMAGE_SUFFIXES))[:_MOST_IMAGES]
    return {str(path): path.read_bytes() for path in paths}


def _compare(project: Project, old: Archive, name: str, images: dict[str, bytes]) -> bool:
    say(f"Comparing with the old archive on {len(images)} images")
    try:
        found = compare(project, old, project.archive_path(name), images)
    except UserError as error:
        warn(f"{name} is built, but its answers could not be compared. {error}")
        return False
    share = mean(found.shares.values())
    say(f"Agreement: {share:.1%}. The best scores differ by at most {found.largest_gap:.4f}.")
    if differing := [image for image, each in found.shares.items() if each < 1]:
        say(f"The answers differ for {listed(differing)}.")
    if found.unanswered:
        say(f"The old archive failed on {listed(found.unanswered)}.")
    if agrees := share >= _MIN_AGREEMENT and found.largest_gap <= _MAX_GAP:
        return agrees
    warn("The answers differ by more than decoding explains. Look at those before you switch.")
    return False


def _next_steps(name: str, old: Path, yaml: Path, old_name: str) -> Iterator[str]:
    yield "Next:"
    yield f"  For int8, add `precision: int8` and `calibration: PHOTOS` in {yaml}, and run:"
    yield f"    servekit archive {name}"
    yield f"  To compare the speed with the server that has {old.name}:"
    yield f"    servekit serve --detach --allow-deploy --port 9080 {name}"
    yield f"    servekit compare localhost:8080/predictions/{old_name} {name}"
    yield "  To replace a version on this folder's server, with no lost requests:"
    yield f"    servekit deploy model_store/{name}.mar"


def _what_is_left(old: OldArchive, name: str, folder: Path) -> Iterator[str]:
    handler = old.manifest.get("handler")
    yield f"The handler {handler} is not one that servekit can replace, so no model is built."
    yield f"The archive's files are in {folder}/, with a draft {name}.yaml. Left to do:"
    if model_file := old.manifest.get("modelFile"):
        yield f"  - Name the network of {model_file} as `architecture`, or export it as .pt2."
    yield "  - Put the handler's resizing, mean and std under `preprocess`."
    yield f"  - Write handlers/{name}.py (docs/handlers.md), or use a shipped handler."
    yield f"  - Move the draft to models/, and run `servekit archive {name}`."
    yield "Until then, `servekit serve` runs the old archive as it is."
