"""Laying out an archive's files in a folder, and having torch-model-archiver write the .mar."""

import shutil
from pathlib import Path

import yaml
from model_archiver import model_packaging_utils as archiver

from servekit.common.digests import visible_files
from servekit.common.errors import UserError
from servekit.packaging.inputs import PACKAGE, Inputs
from servekit.runtime.record import (
    ENTRY_FILE,
    EXAMPLE_FILE,
    FILES_DIR,
    HANDLER_DIR,
    RECORD_FILE,
    Record,
)

_CONFIG_FILE = "model-config.yaml"


def stage_code_and_files(inputs: Inputs, stage: Path) -> None:
    """Put everything but the networks and the record in the folder `stage`."""
    _copy(PACKAGE / "packaging" / "entry.py", stage / ENTRY_FILE)
    _copy(PACKAGE / "__init__.py", stage / "servekit" / "__init__.py")
    _copy(PACKAGE / "runtime", stage / "servekit" / "runtime")
    handler = stage / HANDLER_DIR
    _copy(inputs.handler, handler if inputs.handler.is_dir() else handler / "__init__.py")
    for file in inputs.files:
        _copy(file, stage / FILES_DIR / file.name)
    (stage / EXAMPLE_FILE).write_bytes(inputs.example)
    (stage / _CONFIG_FILE).write_text(yaml.safe_dump(inputs.model.spec.torchserve_settings()))


def pack(stage: Path, record: Record) -> Path:
    """Write NAME.mar beside the folder `stage`."""
    (stage / RECORD_FILE).write_text(record.model_dump_json(indent=2), encoding="utf-8")
    # The archiver's command would first delete <temp>/<model name>, whoever owns that folder, and
    # copy every file there. These are its other two steps.
    manifest = archiver.ModelExportUtils.generate_manifest_json(
        archiver.ModelArchiverConfig(
            record.name, ENTRY_FILE, record.version, config_file=_CONFIG_FILE
        )
    )
    try:  # uncompressed, since weights barely compress
        archiver.ModelExportUtils.archive(stage.parent, record.name, stage, manifest, "zip-store")
    except OSError as error:
        raise UserError(f"torch-model-archiver could not write the archive: {error}") from None
    return stage.with_name(f"{record.name}.mar")


def _copy(source: Path, target: Path) -> None:
    for file in visible_files(source):
        destination = target / file.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
