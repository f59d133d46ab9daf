"""What the stages hand to one another."""

from dataclasses import dataclass

from servekit.runtime import NDArray

_FEW_CHARACTERS = 4
_UNSURE = 0.8


@dataclass(frozen=True, eq=False)
class Line:
    text: str
    score: float  # the mean probability of its characters
    box: NDArray
    is_crowded: bool = False  # read with hardly more steps than it has characters

    @property
    def is_speck(self) -> bool:
        """Stains, rules and textures read as a few unsure characters."""
        return not self.text or (len(self.text) <= _FEW_CHARACTERS and self.score < _UNSURE)

    def blank(self) -> "Line":
        return Line("", self.score, self.box)
