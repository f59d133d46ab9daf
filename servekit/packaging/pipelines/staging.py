"""Laying out a pipeline's members in its archive."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from servekit.common.archive import Archive
from servekit.common.loaded_archive import own_record
from servekit.packaging.pipelines.checks import check_options
from servekit.packaging.spec.model_file import ModelFile
from servekit.runtime.handlers.importing import import_handler
from servekit.runtime.record import (
    EXAMPLE_FILE,
    FILES_DIR,
    HANDLER_DIR,
    MEMBERS_DIR,
    NETWORKS_DIR,
    Record,
    member_network,
)


class Member(NamedTuple):
    file: ModelFile
    archive: Archive


def stage_members(
    model: ModelFile, members: Mapping[str, Member], stage: Path, record: Record
) -> None:
    """Put each member's handler, files and example in `stage`, and its record in `record`."""
    for name, (_, archive) in members.items():
        record.members[name] = own = own_record(archive)
        for prefix in (f"{HANDLER_DIR}/", f"{FILES_DIR}/", EXAMPLE_FILE):
            archive.extract(stage / MEMBERS_DIR / name, prefix)
        schema = import_handler(stage / MEMBERS_DIR / name).Options
        for step in (step for step, each in model.spec.steps.items() if each.model == name):
            check_options(model, step, schema, own.options)
        if own.shared_engine is False:  # it may keep state between calls
            record.shared_engine = False


def stage_networks(members: Mapping[str, Member], stage: Path, record: Record) -> None:
    (stage / NETWORKS_DIR).mkdir(exist_ok=True)
    for model, (_, archive) in members.items():
        with tempfile.TemporaryDirectory(dir=stage.parent) as temp:
            archive.extract(Path(temp), f"{NETWORKS_DIR}/")
            for name, network in own_record(archive).networks.items():
                record.networks[key := member_network(model, name)] = network
                Path(temp, NETWORKS_DIR, name).rename(stage / NETWORKS_DIR / key)
