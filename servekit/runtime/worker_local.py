"""State that belongs to one worker, which is a whole process or a thread of a shared process."""

import threading
from typing import Generic, TypeVar

T = TypeVar("T")


def is_own_process() -> bool:
    """Whether the calling worker has the process to itself."""
    return threading.current_thread() is threading.main_thread()


class WorkerLocal(Generic[T]):
    """A value set by the main thread holds for every thread, such as a handler's own threads.
    A value set by another thread holds for that thread alone."""

    def __init__(self, initial: T) -> None:
        self._of_process = initial
        self._of_thread = threading.local()

    def get(self) -> T:
        return getattr(self._of_thread, "value", self._of_process)

    def set(self, value: T) -> None:
        if is_own_process():
            self._of_process = value
        else:
            self._of_thread.value = value
