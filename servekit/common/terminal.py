"""Printing and progress bars. Users' text is never treated as markup or a terminal command."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

T = TypeVar("T")

_LOG_EVERY_SECONDS = 30
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(text: str = "") -> None:
    print(_escaped(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {_escaped(text)}", file=sys.stderr, flush=True)


def report_error(error: object) -> None:
    print(f"error: {_escaped(str(error))}", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], left: int = 1) -> Iterator[str]:
    """Yield the rows as lines of columns. The first `left` columns are aligned to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    for row in rows:
        cells = zip(aligned, row, widths, strict=True)
        yield "  ".join(align(text, width) for align, text, width in cells)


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
            bar.console.print(f"{done}/{total}  {_escaped(line)}")
            bar.update(task, completed=done, total=total)

        yield advance


@contextmanager
def budget_bar(seconds: float, description: str) -> Iterator[Callable[[str, float], None]]:
    """A bar for a time budget, and a function that prints a line and sets the seconds spent."""
    with _bar() as bar:
        task = bar.add_task(description, total=seconds)

        def advance(line: str, spent: float) -> None:
            bar.console.print(f"{int(spent) // 60:>2}:{int(spent) % 60:02}  {_escaped(line)}")
            bar.update(task, completed=spent)

        yield advance


@contextmanager
def rate_bar(total: int, done: float, unit: str) -> Iterator[Callable[[float], None]]:
    """A bar with the rate and the time left. With no terminal, it prints them periodically."""
    from rich.progress import BarColumn

    with _bar(BarColumn(), "{task.description}") as bar:
        task = bar.add_task(f"{done:,}/{total:,} {unit}", total=total, completed=int(done))
        began, earlier = time.monotonic(), done
        line_at = began + _LOG_EVERY_SECONDS

        def advance(count: float) -> None:
            nonlocal done, line_at
            done, now = done + count, time.monotonic()
            if done > earlier + 1e-6:
                rate = (done - earlier) / (now - began)
                left = timedelta(seconds=round((total - done) / rate))
                text = f"{round(done, 2):,.10g}/{total:,} {unit}, {rate:,.1f} a second, {left} left"
                bar.update(task, completed=done, description=text)
                if now > line_at and not bar.console.is_terminal:
                    line_at = now + _LOG_EVERY_SECONDS
                    bar.console.print(text)

        yield advance


def _bar(*columns: "str | ProgressColumn") -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    # The bar is redrawn rarely, since it shares the cores with the server being measured.
    is_off = not console.is_terminal
    return Progress(*columns, console=console, transient=True, refresh_per_second=1, disable=is_off)


def _escaped(text: str) -> str:
    text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"  # which may lack some of OCR's characters
    return text.encode(encoding, "backslashreplace").decode(encoding)
