"""Pieces of error messages, for both requests and model files."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def quote(value: object, limit: int = 60) -> str:
    """Escape and shorten a user's value for a message."""
    if isinstance(value, bytes):
        is_text = value.isascii() and all(
            each.isprintable() or each.isspace() for each in value.decode()
        )
        text = repr(value.decode()) if is_text else value.hex(" ")
    else:
        text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listed(names: Sequence[str], up_to: int = 3) -> str:
    more = f" and {len(names) - up_to:,} more" if len(names) > up_to else ""
    return ", ".join(names[:up_to]) + more


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` may be a misspelling of."""
    by_folded = {choice.casefold().replace("_", ""): choice for choice in choices}
    close = get_close_matches(word[:100].casefold().replace("_", ""), by_folded, n=1)
    return by_folded[close[0]] if close else None


def suggest(word: str, choices: Iterable[str], list_up_to: int = 20) -> str:
    """Return a sentence that names the choice closest to `word`, or else lists the choices."""
    names = list(dict.fromkeys(choices))
    if meant := closest(word, names):
        return f"Did you mean {meant!r}?"
    if not names:
        return "There are none."
    if len(names) > list_up_to:
        return "None is spelled like it."
    return f"Choose from: {', '.join(names)}."


def first_line(error: Exception) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line[:200]}"
