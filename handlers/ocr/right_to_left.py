"""Arabic and Hebrew. The recogniser reads from left to right, so it gives them in visual order."""

import unicodedata
from collections import Counter


def is_right_to_left(text: str) -> bool:
    """Whether most of the text's letters belong to a right-to-left script."""
    if text.isascii():
        return False
    kinds = Counter(map(unicodedata.bidirectional, text))
    return kinds["R"] + kinds["AL"] > kinds["L"]


def logical_order(visual: str) -> str:
    """Return the text that Unicode's bidirectional algorithm would display as `visual`."""
    if visual.isascii() or not any(map(is_right_to_left, visual)):
        return visual
    from bidi.algorithm import get_display  # only these scripts need the library

    def display(text: str) -> str:
        return str(get_display(text, base_dir="R" if is_right_to_left(visual) else "L"))

    # The algorithm is nearly its own inverse. But a date or a percentage is displayed by the
    # letters before it, which in right-to-left text are met first from the line's other end.
    candidates = [display(visual[::-1])[::-1], display(visual)]
    return next((text for text in candidates if display(text) == visual), candidates[-1])
