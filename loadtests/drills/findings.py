"""What a drill saw."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    figures: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # wrong on any machine
    misses: list[str] = field(default_factory=list)  # targets that depend on its speed

    def note(self, figure: str) -> None:
        self.figures.append(figure)

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def aim(self, holds: object, miss: str) -> None:
        if not holds:
            self.misses.append(miss)
