"""The lines of a PDF page that no font could draw, taken from its text layer."""

import numpy as np

from servekit.runtime import Image

from . import geometry
from .line import Line


def undrawn_lines(page: Image) -> list[Line]:
    """Return the undrawn lines on the page. A line is empty if the text layer can't be trusted."""
    lines = [
        Line((), 1.0, np.array(each["box"], float), known_text=each["text"], is_own_text=True)
        for each in page.info.get("undrawn_text", ())
    ]
    return [line for line in lines if geometry.thickness(np.clip(line.box, 0, page.size)) >= 1]
