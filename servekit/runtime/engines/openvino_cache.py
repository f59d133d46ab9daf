"""Keeps networks that OpenVINO has compiled on disk, so that a worker loads them quickly.

OpenVINO's own cache (CACHE_DIR) writes its files in place, where another worker could read half
of one.
"""

import hashlib
import json
import logging
import mmap
import os
import platform
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openvino
from filelock import lock_descriptor

log = logging.getLogger(__name__)

_FORMAT = 1  # the exported model, and then its CRC-32
_CHECKSUM_BYTES = 4
# Linux caches a file in blocks as large as the writes, and maps a whole block for one constant.
_WRITE_BYTES = 2**16
_CPU_FACTS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ")
_ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OV_CPU_MAX_ISA")

Settings = Mapping[str, object]


class Compiled(NamedTuple):
    model: Any
    file: mmap.mmap | None = None  # a cached model reads its weights from here


@cache
def core() -> Any:
    return openvino.Core()


def machine_digest() -> str:
    """Identify what decides the compiled code: the kind of CPU and OpenVINO's version."""
    return _digest(_cpu_facts(), openvino.__version__, *map(os.environ.get, _ISA_VARIABLES))


def compile_graph(path: Path, settings: Settings) -> Compiled:
    """Compile a graph, through the cache in the folder SERVEKIT_ENGINE_CACHE if that is set.
    A relative folder is beside the graph."""
    if not (folder := os.environ.get("SERVEKIT_ENGINE_CACHE")):
        return Compiled(core().compile_model(path, "CPU", settings))
    files = [each.stat() for each in (path, path.with_suffix(".bin"))]
    stamps = [(each.st_size, each.st_ctime_ns, each.st_ino) for each in files]
    key = _digest(_FORMAT, machine_digest(), str(path.resolve()), stamps, settings)
    entry = path.parent / folder / f"{key}.blob"
    if cached := _read(entry, settings):
        return cached
    model = core().compile_model(path, "CPU", settings)
    try:
        _write(entry, model)
    except (OSError, RuntimeError, MemoryError) as error:
        log.warning("Can't cache the compiled network as %s, so it loads slowly: %s", entry, error)
    # Read back, so that the start-up check tests what later workers will run.
    return _read(entry, settings) or Compiled(model)


def _read(entry: Path, settings: Settings) -> Compiled | None:
    try:
        with entry.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # small blocks, if it is read from the disk
            mapped.madvise(mmap.MADV_NOHUGEPAGE)
        exported = np.frombuffer(mapped, np.uint8)[:-_CHECKSUM_BYTES]
        if _checksum(exported.data) != mapped[-_CHECKSUM_BYTES:]:
            raise ValueError("it is damaged")
        tensor = openvino.Tensor(exported, shared_memory=True)
        return Compiled(core().import_model(tensor, "CPU", settings), mapped)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RuntimeError) as error:
        log.warning("Ignored the cached network %s: %s", entry, error)
        return None


def _write(entry: Path, model: Any) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    partial = entry.with_suffix(".partial")  # a fixed name, so killed writers leave only one
    with entry.with_suffix(".lock").open("wb") as lock:
        if not lock_descriptor(lock.fileno(), blocking=False):  # another worker is writing it
            return
        try:
            exported = model.export_model().getbuffer()
            with partial.open("wb") as file:
                for start in range(0, len(exported), _WRITE_BYTES):
                    file.write(exported[start : start + _WRITE_BYTES])
                file.write(_checksum(exported))
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)


def _checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


@cache
def _cpu_facts() -> list[str]:
    facts = [platform.machine(), core().get_property("CPU", "FULL_DEVICE_NAME")]
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        facts += [line for line in takewhile(str.strip, lines) if line.startswith(_CPU_FACTS)]
    return facts


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
