"""The objects that an image really shows."""

from typing import NamedTuple


class TrueBox(NamedTuple):
    label: str
    box: tuple[float, float, float, float]  # left, top, right and bottom, as shares of the image
    is_crowd: bool = False


class Truth(NamedTuple):
    objects: list[TrueBox]
    size: tuple[int, int] | None = None  # of the image that was labelled, if the file says
