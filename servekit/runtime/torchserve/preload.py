"""Warms the process that workers are forked from, so that they share its pages and start fast."""

import gc
import importlib
import io
import logging
import os
from pathlib import Path

from PIL import Image

from servekit.runtime.allocator import release_freed_memory
from servekit.runtime.engines.openvino_cache import core, machine_digest
from servekit.runtime.media import images
from servekit.runtime.media.fitting import center_crop

log = logging.getLogger(__name__)

_MODULES = (
    "encodings.cp437",  # for the names in a zip file
    "servekit.runtime.torchserve.worker",
    "servekit.runtime.engines.fixed_batch",
    "servekit.runtime.engines.openvino_engine",
)
# Reading a graph loads OpenVINO's reader and its tables of operators. Compiling one starts threads.
_EMPTY_GRAPH = b"""<net name="empty" version="11"><layers>
<layer id="0" name="in" type="Parameter" version="opset1"><data shape="1" element_type="f32"/>
<output><port id="0" precision="FP32"><dim>1</dim></port></output></layer>
<layer id="1" name="out" type="Result" version="opset1">
<input><port id="0"><dim>1</dim></port></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


def preload() -> None:
    """Load all that an OpenVINO model's worker needs. Leaves one thread, and never loads torch."""
    for name in _MODULES:
        importlib.import_module(name)
    _load_image_code()
    machine_digest()  # loads the CPU plugin
    core().read_model(_EMPTY_GRAPH)
    _end_blas_threads()
    # A worker's collector would otherwise write to every object here, and so copy its page.
    gc.collect()
    gc.freeze()
    release_freed_memory()


def _load_image_code() -> None:
    Image.init()  # opening any format but the five commonest imports every plugin
    Image.new("RGB", (16, 16)).save(photo := io.BytesIO(), "JPEG")
    center_crop(images.decode(images.open_image(photo.getvalue(), 1), 1).image, 8)


def _end_blas_threads() -> None:
    """NumPy's OpenBLAS starts threads on import, and ends them at a fork until it needs them."""
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    if len(threads := list(Path("/proc/self/task").glob("*"))) > 1:
        log.warning("The workers' parent has %d threads, so a worker may hang.", len(threads))
