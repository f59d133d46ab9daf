"""The network object that a handler calls, and the choice of its engine on this machine."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL.Image import Image

from servekit.runtime.clock import slow_step
from servekit.runtime.engines import Engine, Placement, has_bf16, open_engine
from servekit.runtime.engines.checking import Probe, probe_file
from servekit.runtime.engines.gpu import UnusableGpu, open_on_gpu, why_not_on_gpu
from servekit.runtime.engines.verdict import earlier_verdict, save_verdict
from servekit.runtime.left_out import restore
from servekit.runtime.media import fitting
from servekit.runtime.record import Device, GpuOptions, NetworkRecord, Preprocess, Variant
from servekit.runtime.types import NDArray

log = logging.getLogger(__name__)

_own_engines: ContextVar["dict[Network, Engine] | None"] = ContextVar("own_engines", default=None)


class UnseenImage:
    """Stands in for an image, to learn whether a handler does anything but `fit` it."""

    __slots__ = ("fitted_by",)

    def __init__(self) -> None:
        self.fitted_by: list[Network] = []


class Network:
    def __init__(
        self,
        name: str,
        opener: Callable[[], Engine],
        record: NetworkRecord,
        description: str,
        *,
        cpu_variant: Variant | None = None,
        is_shared: bool = False,
        takes_jpegs: bool = False,
        threads: int = 1,
    ) -> None:
        self.is_shared = is_shared  # whether it runs in the engine process that the workers share
        self._cpu_variant = cpu_variant  # None on any other device
        self._may_be_copied = not is_shared and bool(cpu_variant and cpu_variant.engine != "torch")
        self._takes_jpegs = takes_jpegs
        self._threads = threads
        self._name = name
        self._opener = opener
        self._engine = opener()
        self._preprocess = record.preprocess
        self._description = description

    def __call__(self, *batches: NDArray) -> Any:
        """Run a batch. Returns an array, or a tuple of them when the network has several."""
        if self._preprocess and (batches[0].dtype != np.uint8 or batches[0].shape[3:] != (3,)):
            raise TypeError(
                "This network normalises images itself, so it takes uint8 of shape (batch, "
                f"height, width, 3), not {batches[0].dtype} of shape {batches[0].shape}."
            )
        return self._run(*batches)

    def fit(self, image: Image) -> NDArray:
        """Resize and crop an image as these weights expect."""
        if isinstance(image, UnseenImage):
            image.fitted_by.append(self)
            return cast(NDArray, image)
        return fitting.fit(image, self._recipe())

    @property
    def min_side(self) -> int | None:
        """The shortest side that `fit` needs. None for nearest-neighbour resizing, which picks
        single pixels that a JPEG decoded at a smaller scale no longer has."""
        recipe = self._recipe()
        return None if recipe.picks_pixels else fitting.side_needed(recipe)

    @cached_property
    def _fitting(self) -> str:
        return self._recipe().fitting

    def __str__(self) -> str:
        return self._description

    def _run(self, *inputs: NDArray) -> Any:
        with slow_step(self._name):
            outputs = self._engine_of_this_thread().run(*inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run_jpegs(self, files: Sequence[bytes]) -> Any:
        return self._run(np.frombuffer(b"".join(files), np.uint8), np.array([*map(len, files)]))

    def _engine_of_this_thread(self) -> Engine:
        if (own := _own_engines.get()) is None:
            return self._engine
        if self not in own:
            own[self] = self._opener()
        return own[self]

    def _reopen(self) -> None:
        """Free the buffers and compiled code that the engine keeps for each input shape."""
        self._engine = self._opener()

    def _recipe(self) -> Preprocess:
        if self._preprocess is None:
            raise ValueError(
                "These weights don't say how to prepare an image. Give the network "
                "`preprocess: {size: ..., mean: [...], std: [...]}` in the model's YAML."
            )
        return self._preprocess


@contextmanager
def own_engines() -> Iterator[None]:
    """Give this thread engines of its own for a block, since an engine runs one call at a time."""
    token = _own_engines.set({})
    try:
        yield
    finally:
        _own_engines.reset(token)


def load_network(
    folder: Path, record: NetworkRecord, wanted: Device, options: GpuOptions, placement: Placement
) -> Network:
    if wanted != "cpu":
        reason = why_not_on_gpu(record, placement.gpu)
        if reason is None and placement.gpu is not None:
            try:
                restore(folder)
                engine, text, takes_jpegs = open_on_gpu(
                    folder, record, options, placement.threads, placement.gpu
                )
                return Network(folder.name, lambda: engine, record, text, takes_jpegs=takes_jpegs)
            except UnusableGpu as error:
                reason = str(error)
            except Exception as error:  # each library raises its own
                if wanted == "cuda" or record.reference.engine == "torch":
                    raise
                reason = str(error)
        if wanted == "cuda":
            raise RuntimeError(
                f"The model's YAML says `device: cuda`, but network {folder.name} can't run there: "
                f"{reason}. Fix that, or use `device: auto`."
            )
        if placement.gpu is not None:
            log.warning("Network %s runs on the CPU and not the GPU: %s.", folder.name, reason)

    def load(variant: Variant) -> Network:
        for file in variant.files if variant != record.tuned else ():
            restore(folder / file)
        opener = partial(open_engine, folder, record, variant, placement.threads, placement.streams)
        text, threads = f"{variant} on cpu", placement.threads
        return Network(folder.name, opener, record, text, cpu_variant=variant, threads=threads)

    for variant in record.variants:
        if variant.precision == "bf16" and not has_bf16():
            continue
        passed = variant == record.reference or earlier_verdict(folder, variant)
        if passed is None:
            # An archive may be served on another kind of CPU than the one whose build checked it.
            network, probe = load(variant), Probe.read(folder, probe_file(record, variant))
            passed = probe.is_answered_by(network._engine, variant.precision, record.has_boxes)
            save_verdict(folder, variant, passed)
            if passed:
                return network
        elif passed:
            break
        log.warning("%s answers wrongly on this CPU, so falling back.", variant)
    return load(variant)
