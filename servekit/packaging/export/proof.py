"""Proving that an archive answers as its weights' own library does, from a photo to the result."""

import io
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from servekit.common.samples import photo
from servekit.packaging.export.recorder import Recorder
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.runtime.engines import Engine
from servekit.runtime.record import NetworkRecord

# Two of one size, which share a call, a tall photo, a strip, and one as large as a camera's.
_PHOTOS = (
    ("cat", 451, 300),
    ("coffee", 451, 300),
    ("astronaut", 335, 512),
    ("motorcycle", 741, 287),
)
_CAMERA_SIZE = (4001, 2699)


class Library(NamedTuple):
    """The code that the weights were made for."""

    name: str
    answer: Callable[[Image.Image], Any]  # a photo's result, in the shape of the handler's reply
    agreement: Callable[[Any, Any], float | None]  # None if both results are empty
    measure: str  # what `agreement` gives
    least: float  # the lowest agreement that passes
    options: Mapping[str, object]  # with which the handler's reply is like `answer`


class Exported(NamedTuple):
    record: NetworkRecord
    engine: Engine  # the reference
    library: Library | None = None


class Proof:
    """Sends the photos through the handler as one batch, and compares the library's results."""

    def __init__(self, entry: NetworkEntry, library: Library, recorder: Recorder) -> None:
        self._entry, self._library, self._recorder = entry, library, recorder
        self._photos = [Image.open(io.BytesIO(each)).convert("RGB") for each in _files()]
        self._expected = [library.answer(each) for each in self._photos]
        found = self._agreements()  # with the reference engine
        self._passed = {number: each for number, each in found.items() if self._passes(each)}
        self._failed = {number: each for number, each in found.items() if not self._passes(each)}

    def require(self, is_built_in: bool) -> None:
        """Raise if the results differ. A user's own handler may differ on purpose, so it only gets
        a warning."""
        entry, library = self._entry, self._library
        for number, found in self._failed.items():
            if isinstance(found, float) and self._is_unsteady(number):
                continue
            detail = f"{library.measure} is {found:.3f}" if isinstance(found, float) else found
            width, height = self._photos[number].size
            problem = f"a {width} x {height} photo gets another result than in {library.name}"
            if not is_built_in:
                entry.say(f"warning: with this project's handler, {problem} ({detail})")
                return
            raise entry.error(
                "weights",
                f"{problem} ({detail}). Set `preprocess` to what training used, and check the "
                "result with `servekit evaluate`, or write a handler.",
            )
        if self._passed:
            entry.say(
                f"results match {library.name} on {len(self._passed)} photos: {library.measure} "
                f"is at least {min(self._passed.values()):.3f}"
            )
        if left := len(self._photos) - len(self._passed):
            reason = "rounding alone changes its result" if self._failed else "it finds nothing"
            entry.say(f"warning: {left} photos prove nothing against {library.name}, as {reason}")

    def holds_on(self, engine: Engine) -> bool:
        """Whether another engine passes on every photo that the reference passes on."""
        with self._recorder.using({self._entry.name: engine}):
            found = self._agreements()
        return all(self._passes(found.get(number, 0.0)) for number in self._passed)

    def _passes(self, found: float | str) -> bool:
        return isinstance(found, float) and found >= self._library.least

    def _agreements(self) -> dict[int, Any]:
        """Each photo's agreement, or why it has none. Photos with empty results are left out."""
        known = self._recorder.handler.Options.model_fields
        options = {name: value for name, value in self._library.options.items() if name in known}
        found: dict[int, Any] = {}
        for number, reply in enumerate(self._recorder.replies(_files(), options)):
            try:
                result = json.loads(reply.body)
                found[number] = self._library.agreement(result, self._expected[number])
            except (LookupError, TypeError, ValueError):
                found[number] = str(reply.error or "the reply has another shape")
        return {number: each for number, each in found.items() if each is not None}

    def _is_unsteady(self, number: int) -> bool:
        """Whether the library disagrees with itself when pixels change by one step, as it may with
        barely trained weights. Two right ways of resizing differ by as much."""
        pixels, library = np.asarray(self._photos[number], np.int16), self._library
        rng = np.random.default_rng(0)
        changes: list[Any] = [1, -1, *(rng.integers(-1, 2, pixels.shape, np.int16) for _ in (1, 2))]
        for change in changes:
            result = library.answer(
                Image.fromarray((pixels + change).clip(0, 255).astype(np.uint8))
            )
            if not self._passes(library.agreement(result, self._expected[number]) or 0.0):
                return True
        return False


@cache
def _files() -> list[bytes]:
    small = [photo(name).crop((0, 0, width, height)) for name, width, height in _PHOTOS]
    # An enlarged photo is smooth, and only fine detail shows whether resizing antialiases.
    large = np.asarray(photo("motorcycle").resize(_CAMERA_SIZE))
    grain = np.random.default_rng(0).integers(-32, 33, (*large.shape[:2], 1), np.int16)
    camera = Image.fromarray((large + grain).clip(0, 255).astype(np.uint8))

    def saved(image: Image.Image) -> bytes:
        image.save(file := io.BytesIO(), "JPEG", quality=92)
        return file.getvalue()

    return [saved(each) for each in (*small, camera)]
