"""The base class for handlers that turn one image into one result."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
from PIL.Image import Image
from PIL.ImageFile import ImageFile

from servekit.runtime.clock import Clock
from servekit.runtime.errors import RequestError, attempt, attempt_batch
from servekit.runtime.handlers.base import Handler, Job
from servekit.runtime.handlers.context import Hook, ImageContext
from servekit.runtime.handlers.device_decoding import only_fits, suits_device
from servekit.runtime.media import images
from servekit.runtime.media.footprint import footprint_of
from servekit.runtime.media.pictures import Picture
from servekit.runtime.memory import NeedsMemory, require
from servekit.runtime.types import NDArray

# A request may hold many images, so they reach `predict` at least this many at a time.
_MIN_CHUNK = 8


class ImageHandler(Handler):
    """Subclass this, and write `preprocess` and `postprocess`. docs/handlers.md shows how."""

    min_side: int | None = None
    """The shortest side that `preprocess` needs. Set it, and large JPEGs decode much faster."""

    # With `*args` and `**kwargs`, type checkers accept an override with or without `context`.
    @abstractmethod
    def preprocess(self, image: Image, *args: Any, **kwargs: Any) -> NDArray:
        """Turn one upright RGB image into one row of the batch.

        Add a parameter `context`, with no default, to get the image's ImageContext.
        """

    def predict(self, batch: NDArray) -> Any:
        """Run a stack of rows. Return an array with a row for each, or a tuple of such arrays."""
        return self.networks["model"](batch)

    @abstractmethod
    def postprocess(self, output: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        """Turn one image's row of the output into its reply, which is sent as JSON.

        Add a parameter `context`, with no default, to get the image's ImageContext.
        """

    def working_bytes(self, width: int, height: int) -> float:
        """The most memory that `preprocess` takes beside an image of this size, which the server
        reserves. The default allows for one copy as an array."""
        return 6 * width * height

    @cached_property
    def _image_hooks(self) -> tuple[Hook, Hook]:
        return Hook(self.preprocess), Hook(self.postprocess)

    def _answer(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        outcomes: dict[int, Any] = {}
        headers: dict[int, ImageFile | Picture] = {}
        contexts: dict[int, ImageContext] = {}
        pixels: Counter[int] = Counter()
        with clock.stage("decode"):
            for index, job in enumerate(jobs):
                header = attempt(self._open, job)
                if isinstance(header, RequestError):
                    outcomes[index] = header
                else:
                    headers[index] = header
                    pixels[job.request] += header.size[0] * header.size[1]

        # A request that must wait for memory is sent again whole.
        deferred = {jobs[n].request: e for n, e in outcomes.items() if isinstance(e, NeedsMemory)}
        for index in [each for each in headers if jobs[each].request in deferred]:
            outcomes[index] = deferred[jobs[index].request]
            del headers[index]

        if self._decodes_on_device:
            for index, output in self._run_on_device(jobs, headers, clock):
                context = ImageContext(headers.pop(index).size, 1.0)
                with clock.stage("postprocess"):
                    outcomes[index] = attempt(self._to_result, jobs[index], context, output)

        # Light requests go first, so that when time runs out only the heavy ones fail.
        waiting = iter(sorted(headers, key=lambda index: pixels[jobs[index].request]))
        while chunk := list(islice(waiting, self._chunk_size)):
            by_shape: defaultdict[object, dict[int, NDArray]] = defaultdict(dict)
            for index in chunk:
                # Popped, so that only one full-size image is in memory at a time.
                prepared = attempt(self._to_row, headers.pop(index), clock)
                if isinstance(prepared, RequestError):
                    outcomes[index] = prepared
                else:
                    row, contexts[index] = prepared
                    by_shape[row.shape, row.dtype][index] = row
            for rows in by_shape.values():
                with clock.stage("model"):
                    outputs = attempt_batch(self._predict_rows, list(rows.values()))
                with clock.stage("postprocess"):
                    for index, output in zip(rows, outputs, strict=True):
                        context = contexts.pop(index)
                        if not isinstance(output, RequestError):
                            output = attempt(self._to_result, jobs[index], context, output)
                        outcomes[index] = output
        return [outcomes[index] for index in range(len(jobs))]

    def _to_result(self, job: Job, context: ImageContext, output: Any) -> Any:
        _, postprocess = self._image_hooks
        if job.whole_options:  # on copies, since a handler may change what it is given
            job.whole = postprocess(deepcopy(context), deepcopy(output), job.whole_options)
        return postprocess(context, output, job.options)

    def _open(self, job: Job) -> ImageFile | Picture:
        if job.picture:
            width, height = job.picture.size
            require(
                0 if self._only_fits else 4 * width * height + self.working_bytes(width, height)
            )
            return job.picture
        header = images.open_image(job.data, self._record.limits.megapixels)
        footprint = footprint_of(header, self.min_side)
        require(footprint.with_work(self.working_bytes(*footprint.size)))
        return header

    @cached_property
    def _chunk_size(self) -> int:
        """On a CPU, a larger batch than the warm-up's would take memory that nothing counts."""
        is_on_cpu = any(each._cpu_variant for each in self.networks.values())
        return max(self._record.batch_size, 1 if is_on_cpu else _MIN_CHUNK)

    @cached_property
    def _only_fits(self) -> bool:
        network, takes_context = self.networks.get("model"), self._image_hooks[0].takes_context
        return bool(network) and not takes_context and only_fits(self.preprocess, network)

    @cached_property
    def _decodes_on_device(self) -> bool:
        is_usual = type(self).predict is ImageHandler.predict and "model" in self.networks
        return is_usual and self.networks["model"]._takes_jpegs and self._only_fits

    def _run_on_device(
        self, jobs: Sequence[Job], headers: Mapping[int, ImageFile | Picture], clock: Clock
    ) -> Iterator[tuple[int, Any]]:
        """Yield the outputs of the JPEGs that the GPU has decoded. The CPU gets the others."""

        def run(indices: list[int]) -> list[Any]:
            clock.check()
            output = self.networks["model"]._run_jpegs([jobs[index].data for index in indices])
            return _rows_of(output, len(indices))

        files = {n: each for n, each in headers.items() if not isinstance(each, Picture)}
        waiting = iter([n for n, header in files.items() if suits_device(header, jobs[n].data)])
        while chunk := list(islice(waiting, self._chunk_size)):
            with clock.stage("model"):
                outputs = attempt_batch(run, chunk)
            for index, output in zip(chunk, outputs, strict=True):
                if not isinstance(output, RequestError):
                    yield index, output

    def _to_row(self, source: ImageFile | Picture, clock: Clock) -> tuple[NDArray, ImageContext]:
        preprocess, _ = self._image_hooks
        clock.check()
        with clock.stage("decode"):
            if isinstance(source, Picture):
                image, size, scale = source.decoded(self.min_side)
            else:
                image, size, scale = images.decode(
                    source, self._record.limits.megapixels, self.min_side
                )
        context = ImageContext(size, scale)
        with clock.stage("preprocess"):
            if not isinstance(source, Picture):
                return np.asarray(preprocess(context, image)), context
            if self._only_fits:
                network = self.networks["model"]
                return source.fitted(network._fitting, partial(network.fit, image)), context
            return np.asarray(preprocess(context, image.copy())), context  # it may draw on it

    def _predict_rows(self, rows: list[NDArray]) -> list[Any]:
        return _rows_of(self.predict(np.stack(rows)), len(rows))


def _rows_of(output: Any, count: int) -> list[Any]:
    rows = list(zip(*output, strict=True) if isinstance(output, tuple) else output)
    if len(rows) != count:
        raise ValueError(f"predict() returned {len(rows)} rows for {count} images")
    return rows
