"""Printing, in which users' text is never markup or a terminal command."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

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


def _harmless(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
