"""The in-process model that `servekit.load` returns."""

import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from PIL import ImageOps
from PIL.Image import Image

from servekit.common.answering import Item, read_within
from servekit.common.loaded_archive import LoadedArchive
from servekit.runtime.errors import RequestError
from servekit.runtime.media.images import decoder_errors
from servekit.runtime.protocols.replies import FileEncoder

Input: TypeAlias = bytes | bytearray | memoryview | str | os.PathLike[str] | Image

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Model:
    """An archive loaded into this process. It is thread-safe, and runs one batch at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        loaded = LoadedArchive(Path(path).expanduser())
        self._loaded: LoadedArchive | None = loaded
        self._record = loaded.record
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def version(self) -> str:
        return self._record.version

    def predict(self, image: Input, /, **options: object) -> Any:
        """Return the reply that the server would send, or raise its RequestError.

        A reply is parsed JSON. In another format, it is text or bytes.
        """
        return next(self._answers([image], False, options))

    def predict_many(
        self, images: Iterable[Input], /, *, return_errors: bool = False, **options: Any
    ) -> Iterator[Any]:
        """Yield each image's reply in order, reading one batch of `images` at a time.

        An image's error is raised in place of its reply, or with `return_errors` is yielded.
        """
        if isinstance(images, bytes | bytearray | memoryview | str | os.PathLike | Image):
            raise TypeError("predict_many takes an iterable of images. For one, use predict.")
        return self._answers(images, return_errors, options)

    def close(self) -> None:
        """Wait for any running batch, then free the model's memory and files."""
        with self._lock:
            if self._loaded:
                self._loaded.close()
            self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<servekit.Model {self.name} {self.version}>"

    def _answers(
        self, images: Iterable[Input], return_errors: bool, options: Mapping[str, object]
    ) -> Iterator[Any]:
        options = {name: _plain(value) for name, value in options.items()}
        # Read each image at once, since a generator may reuse or close the object that it yielded.
        read = (self._read(image, options) for image in images)
        while batch := list(islice(read, self._record.batch_size)):
            with self._lock:
                if self._loaded is None:
                    raise ValueError(f"{self.name} is closed. Load it again.")
                items = [each for each in batch if isinstance(each, Item)]
                answered = iter(self._loaded.outcomes(items))
            for each in batch:
                outcome = next(answered) if isinstance(each, Item) else each
                if isinstance(outcome, Exception) and not return_errors:
                    raise outcome
                yield outcome

    def _read(self, image: Input, options: Mapping[str, object]) -> Item | RequestError | OSError:
        item = partial(Item, options=options, encoder=FileEncoder())
        try:
            if isinstance(image, bytes | bytearray | memoryview):
                return item(bytes(image))
            if isinstance(image, str | os.PathLike):
                return item(read_within(Path(image).expanduser(), self._record.limits))
            if isinstance(image, Image):
                with decoder_errors(self._record.limits.megapixels):
                    return item(_as_file(image), is_limited=False)
        except (RequestError, OSError) as error:
            return error
        raise TypeError(
            f"Expected bytes, a path or a PIL image, not {type(image).__name__}. For an array of "
            "pixels, use PIL.Image.fromarray."
        )


def _plain(value: object) -> object:
    """Convert an option to JSON's types, so that pages=(1, 2) means what [1, 2] does."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if type(value) in (tuple, range) and isinstance(value, Iterable) else value


def _as_file(image: Image) -> bytes:
    """Encode a PIL image uncompressed, so that the decoder for uploads converts its colours too."""
    upright, file = ImageOps.exif_transpose(image), io.BytesIO()
    if upright.mode in _PNG_MODES:
        upright.save(file, "PNG", compress_level=0)
    elif upright.mode in ("CMYK", "F", "I", "I;16B"):
        upright.save(file, "TIFF", compression="raw")
    else:
        upright.convert("RGBA").save(file, "PNG", compress_level=0)
    return file.getvalue()
