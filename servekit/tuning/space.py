"""The settings that the tuner chooses among."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from servekit.bench.load.plan import counted

# TorchServe's clock has millisecond steps, so a delay of 1 cuts some batches short.
DELAYS_MS = (2, 8, 32)
_CPU_BATCHES = (1, 2, 4, 8, 16, 32)
_GPU_BATCHES = (*_CPU_BATCHES, 64, 128)


class Layout(NamedTuple):
    """The worker processes, the threads of each, and whether they share one engine."""

    workers: int
    threads: int
    shared_engine: bool = False

    def __str__(self) -> str:
        shared = ", shared engine" if self.shared_engine else ""
        return f"{counted(self.workers, 'worker')} x {counted(self.threads, 'thread')}{shared}"


class Candidate(BaseModel, frozen=True):
    workers: int
    threads: int
    shared_engine: bool = False
    batch_size: int
    delay_ms: int  # 0 with batches of 1, which never wait

    @classmethod
    def of(cls, layout: Layout, batch_size: int, delay_ms: int = DELAYS_MS[0]) -> "Candidate":
        delay_ms = (delay_ms or DELAYS_MS[0]) if batch_size > 1 else 0
        return cls(**layout._asdict(), batch_size=batch_size, delay_ms=delay_ms)

    @property
    def layout(self) -> Layout:
        return Layout(self.workers, self.threads, self.shared_engine)

    def __str__(self) -> str:
        """A saved search is named by a digest of this text, so rewording it breaks resuming."""
        delay = f", delay {self.delay_ms} ms" if self.batch_size > 1 else ""
        return f"{self.layout}, batch {self.batch_size}{delay}"


@dataclass(frozen=True)
class Space:
    layouts: Sequence[Layout]  # the likeliest first
    batch_sizes: Sequence[int]

    @classmethod
    def for_machine(cls, cores: int, has_gpu: bool = False, may_share: bool = False) -> "Space":
        fewer = [cores >> halvings for halvings in range(cores.bit_length())]
        every_core = [Layout(workers, cores // workers) for workers in fewer]
        # More workers than cores suit a handler that waits. Idle cores suit one that can't scale.
        others = [Layout(workers, 1) for workers in (cores * 3 // 2, 2 * cores, *fewer)]
        counts = [cores, 2 * cores, *fewer[1:3]] if has_gpu else [cores, 2 * cores]
        shared = [Layout(workers, 1, shared_engine=True) for workers in counts if may_share]
        if has_gpu:  # fewest workers first, since each unshared worker puts a copy on the GPU
            return cls(list(dict.fromkeys([*shared, *others[:1:-1]])), _GPU_BATCHES)
        layouts = [*every_core[:2], others[0], *shared, *every_core[2:], *others[1:]]
        return cls(list(dict.fromkeys(layouts)), _CPU_BATCHES)

    def grid(self) -> list[Candidate]:
        points = (
            Candidate.of(layout, size, delay)
            for layout in self.layouts
            for size in self.batch_sizes
            for delay in DELAYS_MS
        )
        return list(dict.fromkeys(points))

    def neighbours(self, centre: Candidate) -> list[Candidate]:
        """The candidates one step away in batch size, delay or layout, in that order."""
        layout, size, delay = centre.layout, centre.batch_size, centre.delay_ms
        steps = [
            *(Candidate.of(layout, each, delay) for each in _beside(size, self.batch_sizes)),
            *(Candidate.of(layout, size, each) for each in _beside(delay, DELAYS_MS)),
            *(Candidate.of(each, size, delay) for each in self.layouts),
        ]
        return [step for step in dict.fromkeys(steps) if step != centre]


def _beside(value: int, ladder: Sequence[int]) -> list[int]:
    above, below = ([n for n in ladder if n > value], [n for n in ladder if n < value])
    return above[:1] + below[-1:]
