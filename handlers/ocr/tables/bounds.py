"""An upright rectangle on the straightened page."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self


class Bounded(Protocol):
    @property
    def bounds(self) -> "Bounds": ...


class Bounds(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, parts: Iterable[Bounded]) -> Self:
        lefts, tops, rights, bottoms = zip(*(each.bounds for each in parts), strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    def grown(self, margin: float) -> "Bounds":
        return Bounds(
            self.left - margin, self.top - margin, self.right + margin, self.bottom + margin
        )

    def holds(self, part: Bounded) -> bool:
        """Whether a part's centre lies inside."""
        left, top, right, bottom = part.bounds
        return (
            self.left < (left + right) / 2 < self.right
            and self.top < (top + bottom) / 2 < self.bottom
        )
