"""Which offset of each partition may be committed, when messages finish in any order."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(eq=False)
class Partition:
    """One consumer's hold on a partition. Getting the partition again makes a new one."""

    number: int
    unfinished: set[int] = field(default_factory=set)
    end: int | None = None  # the offset after the last one that was taken
    is_held: bool = True

    @property
    def committable(self) -> int | None:
        return min(self.unfinished, default=self.end)


class Offsets:
    def __init__(self) -> None:
        self._partitions: dict[int, Partition] = {}
        self._changed = threading.Condition()

    def take(self, number: int, offset: int) -> Partition:
        with self._changed:
            partition = self._partitions.setdefault(number, Partition(number))
            partition.unfinished.add(offset)
            partition.end = offset + 1
            return partition

    def finish(self, partition: Partition, offset: int) -> None:
        with self._changed:
            partition.unfinished.discard(offset)
            self._changed.notify_all()

    def committable(self) -> dict[int, int]:
        with self._changed:
            offsets = {number: each.committable for number, each in self._partitions.items()}
        return {number: offset for number, offset in offsets.items() if offset is not None}

    def wait_for(self, numbers: Collection[int], seconds: float) -> None:
        """Wait until these partitions' messages are finished, or the time is up."""
        with self._changed:
            own = [each for number, each in self._partitions.items() if number in numbers]
            self._changed.wait_for(lambda: not any(each.unfinished for each in own), seconds)

    def release(self, numbers: Collection[int]) -> None:
        with self._changed:
            for number in self._partitions.keys() & set(numbers):
                self._partitions.pop(number).is_held = False
