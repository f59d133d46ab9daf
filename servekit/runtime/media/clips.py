"""What a video, an animation and a file of several pages have in common: frames, read in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple

from PIL.Image import Image

from servekit.runtime.errors import TooLarge
from servekit.runtime.record import Limits

Mode = Literal["auto", "first", "all", "key"]


class Shot(NamedTuple):
    """A frame that a model must read, as upright RGB."""

    number: int
    seconds: float | None  # None for a page
    image: Image


class Unread(NamedTuple):
    reason: str
    from_seconds: float | None = None
    to_seconds: float | None = None  # None for the end
    from_frame: int | None = None


class Clip(ABC):
    size: tuple[int, int]
    decoder_bytes: float  # the most that decoding holds at once

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.end: float | None = None  # in seconds, once the last frame has been read
        self.unread: list[Unread] = []

    @abstractmethod
    def shots(self, mode: Mode, interval: float) -> Iterator[Shot | None]:
        """The chosen frames. Between them comes None now and then, so that the caller may pause."""

    def close(self) -> None:  # noqa: B027
        """End the decoder's process, if there is one."""

    def _check_length(self, seconds: float) -> None:
        if seconds > self._limits.seconds:
            raise TooLarge(
                f"The clip lasts {seconds:,.1f} s or more, and the limit is "
                f"{self._limits.seconds:g} s. Cut it, use `servekit batch`, or raise the model's "
                "limits.seconds."
            )
