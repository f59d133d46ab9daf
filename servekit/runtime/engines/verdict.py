"""Remembers whether a network's fast variant passed its start-up check on this kind of CPU."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from servekit.runtime.record import Variant


class _Verdict(BaseModel):
    format: Literal[1] = 1
    passed: bool


def has_started_before() -> bool:
    """Whether the server says that this archive has passed its start-up on this machine."""
    return os.environ.get("SERVEKIT_SKIP_WARM_UP") == "1"


def earlier_verdict(folder: Path, variant: Variant) -> bool | None:
    """Return whether the network in `folder` passed, or None if it must be checked now."""
    if has_started_before():
        with suppress(OSError, ValueError):  # missing, torn or of another format
            return _Verdict.model_validate_json(_path(folder, variant).read_bytes()).passed
    return None


def save_verdict(folder: Path, variant: Variant, passed: bool) -> None:
    with suppress(OSError):  # the next worker then checks again
        _path(folder, variant).write_text(_Verdict(passed=passed).model_dump_json())


def _path(folder: Path, variant: Variant) -> Path:
    from servekit.runtime.engines.openvino_cache import machine_digest

    return folder / f".verdict-{variant.precision}-{machine_digest()}.json"
