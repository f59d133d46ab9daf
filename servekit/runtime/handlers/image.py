"""The base class for handlers that turn one image into one result."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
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
from servekit.runtime.record import CONTEXT_FORMAT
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

    @classmethod
    def _oldest_format(cls) -> int:
        return CONTEXT_FORMAT if any(hook.takes_context for hook in _hooks_of(cls)) else 1

    @cached_property
    def _image_hooks(self) -> tuple[Hook, Hook]:
        return _hooks_of(type(self))

    def _answer(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        outcomes: dict[int, Any] = {}
        headers: dict[int, ImageFile] = {}
        contexts: dict[int, ImageContext] = {}
        pixels: Counter[int] = Counter()
        _, postprocess = self._image_hooks
        with clock.stage("decode"):
            for index, job in enumerate(jobs):
                header = attempt(images.open_image, job.data, self._record.limits.megapixels)
                if isinstance(header, RequestError):
                    outcomes[index] = header
                else:
                    headers[index] = header
                    pixels[job.request] += header.width * header.height

        if self._decodes_on_device:
            for index, output in self._run_on_device(jobs, headers, clock):
                context = ImageContext(headers.pop(index).size, 1.0)
                with clock.stage("postprocess"):
                    options = jobs[index].options
                    outcomes[index] = attempt(postprocess, self, context, output, options)

        # Light requests go first, so that when time runs out only the heavy ones fail.
        waiting = iter(sorted(headers, key=lambda index: pixels[jobs[index].request]))
        while chunk := list(islice(waiting, max(self._record.batch_size, _MIN_CHUNK))):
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
                        context, options = contexts.pop(index), jobs[index].options
                        if not isinstance(output, RequestError):
                            output = attempt(postprocess, self, context, output, options)
                        outcomes[index] = output
        return [outcomes[index] for index in range(len(jobs))]

    @cached_property
    def _decodes_on_device(self) -> bool:
        network = self.networks.get("model")
        is_usual = (
            type(self).predict is ImageHandler.predict and not self._image_hooks[0].takes_context
        )
        return bool(network and network._takes_jpegs and is_usual) and only_fits(
            self.preprocess, network
        )

    def _run_on_device(
        self, jobs: Sequence[Job], headers: Mapping[int, ImageFile], clock: Clock
    ) -> Iterator[tuple[int, Any]]:
        """Yield the outputs of the JPEGs that the GPU has decoded. The CPU gets the others."""

        def run(indices: list[int]) -> list[Any]:
            clock.check()
            output = self.networks["model"]._run_jpegs([jobs[index].data for index in indices])
            return _rows_of(output, len(indices))

        waiting = iter([n for n, header in headers.items() if suits_device(header, jobs[n].data)])
        while chunk := list(islice(waiting, max(self._record.batch_size, _MIN_CHUNK))):
            with clock.stage("model"):
                outputs = attempt_batch(run, chunk)
            for index, output in zip(chunk, outputs, strict=True):
                if not isinstance(output, RequestError):
                    yield index, output

    def _to_row(self, header: ImageFile, clock: Clock) -> tuple[NDArray, ImageContext]:
        preprocess, _ = self._image_hooks
        clock.check()
        with clock.stage("decode"):
            decoded = images.decode_reduced(header, self._record.limits.megapixels, self.min_side)
        context = ImageContext(decoded.original_size, decoded.scale)
        with clock.stage("preprocess"):
            return np.asarray(preprocess(self, context, decoded.image)), context

    def _predict_rows(self, rows: list[NDArray]) -> list[Any]:
        return _rows_of(self.predict(np.stack(rows)), len(rows))


def _rows_of(output: Any, count: int) -> list[Any]:
    rows = list(zip(*output, strict=True) if isinstance(output, tuple) else output)
    if len(rows) != count:
        raise ValueError(f"predict() returned {len(rows)} rows for {count} images")
    return rows


def _hooks_of(handler: type[ImageHandler]) -> tuple[Hook, Hook]:
    return Hook(handler, "preprocess", usual_count=1), Hook(handler, "postprocess", usual_count=2)
