"""This machine's CPU, cores and GPUs, found without importing torch."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from servekit.runtime.cores import available_cores
from servekit.runtime.record import Hardware


class Gpu(NamedTuple):
    number: str  # its index in nvidia-smi
    uuid: str
    name: str


def this_machine() -> Hardware:
    return Hardware(
        cpu=cpu_name(), cores=available_cores(), gpus=[each.name for each in visible_gpus()]
    )


def cpu_name() -> str:
    with suppress(OSError, IndexError):
        return str(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]).strip()
    return platform.processor() or platform.machine()


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA shows. It reads CUDA_VISIBLE_DEVICES up to the first invalid entry."""
    installed, written = _installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if written is None:
        return installed
    visible: list[Gpu] = []
    for entry in map(str.strip, written.split(",")):
        if entry.startswith("MIG-"):  # a part of a GPU; a process can use only one
            return visible or installed[:1]
        is_uuid = entry.startswith("GPU-")
        named = [
            e for e in installed if (e.uuid.startswith(entry) if is_uuid else e.number == entry)
        ]
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _installed_gpus() -> list[Gpu]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except FileNotFoundError:  # a container may have the devices without the tool
        devices = list(Path("/dev").glob("nvidia[0-9]*"))
        return [Gpu(str(number), "", "NVIDIA GPU") for number in range(len(devices))]
    except (OSError, subprocess.SubprocessError):
        return []
    return [Gpu(*line.split(", ", 2)) for line in done.stdout.splitlines() if line.count(", ") >= 2]
