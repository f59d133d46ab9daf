"""What the stages hand to one another."""

from dataclasses import dataclass

from servekit.runtime import NDArray


@dataclass(frozen=True, eq=False)
class Line:
    text: str
    score: float  # the mean probability of its characters
    box: NDArray
    is_crowded: bool = False  # read with hardly more steps than it has characters

    def blank(self) -> "Line":
        return Line("", self.score, self.box)
