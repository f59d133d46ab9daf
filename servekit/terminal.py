"""Printing, in which users' text is never markup or a terminal command."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(text: str = "") -> None:
    print(_harmless(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {_harmless(text)}", file=sys.stderr, flush=True)


def report_error(error: object) -> None:
    print(f"error: {_harmless(str(error))}", file=sys.stderr, flush=True)


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )


@contextmanager
def counter(total: int, description: str) -> Iterator[Callable[[str], None]]:
    """A progress bar, and a function that advances it and prints a line about that step."""
    with _bar() as bar:
        task, done = bar.add_task(description, total=total), 0

        def advance(line: str) -> None:
            nonlocal done, total
            done += 1
            total = max(total, done)
            bar.console.print(f"{done}/{total}  {_harmless(line)}")
            bar.update(task, completed=done, total=total)

        yield advance


@contextmanager
def budget_bar(seconds: float, description: str) -> Iterator[Callable[[str, float], None]]:
    """The same for time: the function takes a line, and the seconds spent so far."""
    with _bar() as bar:
        task = bar.add_task(description, total=seconds)

        def advance(line: str, spent: float) -> None:
            bar.console.print(f"{int(spent) // 60:>2}:{int(spent) % 60:02}  {_harmless(line)}")
            bar.update(task, completed=spent)

        yield advance


def _bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    # It is redrawn rarely, since it shares the cores with what is being measured.
    return Progress(console=console, transient=True, refresh_per_second=1)


def _harmless(text: str) -> str:
    text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"  # OCR's text may be more than the terminal can show
    return text.encode(encoding, "backslashreplace").decode(encoding)
