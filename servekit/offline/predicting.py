"""The interface of a model in Python, whether it runs in this process or on a server."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from PIL import ImageOps
from PIL.Image import Image

from servekit.runtime.errors import RequestError
from servekit.runtime.media.colour import rgb_converter
from servekit.runtime.media.images import decoder_errors
from servekit.runtime.protocols.plain import check_size
from servekit.runtime.record import Limits

Input: TypeAlias = bytes | bytearray | memoryview | str | os.PathLike[str] | Image

_TRANSPARENT_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class File(NamedTuple):
    data: bytes
    is_encoded_here: bool = False  # from a PIL image, so its size is no fault of the caller's


class Predicting(ABC):
    _limits: Limits | None = None  # None if only a server knows them

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _outcomes(
        self, files: Iterator[File | Exception], options: Mapping[str, object]
    ) -> Iterator[Any]:
        """Yield each file's reply or error in order. An error in `files` is its own outcome."""

    def predict(self, image: Input, /, **options: object) -> Any:
        """Return the reply that the server would send, or raise its RequestError.

        A reply is parsed JSON. In another format, it is text or bytes.
        """
        return next(self._answers([image], False, options))

    def predict_many(
        self, images: Iterable[Input], /, *, return_errors: bool = False, **options: Any
    ) -> Iterator[Any]:
        """Yield each image's reply in order, reading only a few of `images` ahead.

        An image's error is raised in place of its reply, or with `return_errors` is yielded.
        """
        if isinstance(images, bytes | bytearray | memoryview | str | os.PathLike | Image):
            raise TypeError("predict_many takes an iterable of images. For one, use predict.")
        return self._answers(images, return_errors, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<servekit.{type(self).__name__} {self.name} {self.version}>"

    def _answers(
        self, images: Iterable[Input], return_errors: bool, options: Mapping[str, object]
    ) -> Iterator[Any]:
        options = {name: _plain(value) for name, value in options.items()}
        # Read each image at once, since a generator may reuse or close the object that it yielded.
        for outcome in self._outcomes(map(self._read, images), options):
            if isinstance(outcome, Exception) and not return_errors:
                raise outcome
            yield outcome

    def _read(self, image: Input) -> File | RequestError | OSError:
        try:
            if isinstance(image, bytes | bytearray | memoryview):
                return File(bytes(image))
            if isinstance(image, str | os.PathLike):
                path = Path(image).expanduser()
                if self._limits:
                    check_size(path.stat().st_size, self._limits)
                return File(path.read_bytes())
            if isinstance(image, Image):
                with decoder_errors((self._limits or Limits()).megapixels):
                    return File(_as_file(image, is_sent=self._limits is None), is_encoded_here=True)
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


def _as_file(image: Image, is_sent: bool) -> bytes:
    """Encode a PIL image as a PNG, in the colours that its own file would give."""
    upright, file = ImageOps.exif_transpose(image), io.BytesIO()
    if image.has_transparency_data:  # the handler's decoder chooses the backdrop
        upright = upright if upright.mode in _TRANSPARENT_PNG_MODES else upright.convert("RGBA")
    elif convert := rgb_converter(image):
        upright = convert(upright)
        upright.info = {}
    upright.save(file, "PNG", compress_level=int(is_sent))
    return file.getvalue()
