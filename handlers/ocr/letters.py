"""Where each character of a line has its ink."""

import re

import cv2
import numpy as np

from servekit.runtime import Image

from . import crops, geometry, ink
from .line import Line

HEIGHT = 56
_MARGIN = 0.12  # in line heights, since a box may cut off an underscore
_TALL = re.compile(r"[0-9A-IK-PR-Zbdhkl]")
_SHORT = re.compile(r"[acemnorsuvwxz]")
_X_HEIGHT = 0.72  # in heights of a capital letter


class Letters:
    """A line's ink, levelled, with the mark of each character that has one to itself."""

    def __init__(self, page: Image, line: Line) -> None:
        box = geometry.trimmed(line.box, -_MARGIN)
        self.box, self.width = box, max(1, round(crops.natural_width(box, HEIGHT)))
        self.scale = geometry.height(box) / HEIGHT
        grey = crops.cut_grey(page, box, self.width, HEIGHT)
        paper = ink.quantile(np.concatenate([grey[3], grey[-4], grey[:, 0], grey[:, -1]]), 0.5)
        self.contrast = cv2.absdiff(grey, np.full_like(grey, paper))
        self.strongest = max(1, ink.quantile(self.contrast, 0.985))
        self.marks = marks = ink.find_marks(self.contrast, 0.5 * self.strongest)
        is_own = (np.abs(marks.centres[:, 1] / HEIGHT - 0.47) < 0.3) & (marks.heights < HEIGHT)
        own = marks.bounds[is_own & (marks.areas > 5)]
        numbers = [n for n, each in enumerate(line.places) if not each.character.isspace()]
        self.bounds: dict[int, list[int]] = {}  # by the character's number in the line
        if len(own) and numbers:
            xs = self.width * np.array([line.places[n].x for n in numbers])
            distances = np.abs(xs[:, None] - (own[:, 0] + own[:, 2]) / 2)
            nearest, theirs = distances.argmin(axis=1).tolist(), distances.argmin(axis=0).tolist()
            listed = own.tolist()
            self.bounds = {numbers[n]: listed[m] for n, m in enumerate(nearest) if theirs[m] == n}
        tall, short = (
            [e for n, e in self.bounds.items() if kind.match(line.places[n].character)]
            for kind in (_TALL, _SHORT)
        )
        heights = sorted(
            [b - t for _, t, _, b in tall] + [(b - t) / _X_HEIGHT for _, t, _, b in short]
        )
        self.cap: float = heights[2 * len(heights) // 3] if heights else 0
        self.standing = sorted(e for e in tall + short if e[3] - e[1] > 0.6 * self.cap)
        # Broken or blotted letters can take any shape.
        is_alone = (
            len(own) <= len(numbers) + sum(e.character in 'ij:;=%!?"' for e in line.places) + 1
        )
        grain = np.count_nonzero(marks.areas <= 5) / max(1, len(numbers))
        self.is_crisp = is_alone and grain < 0.3

    def baseline_near(self, x: float) -> float:
        """The lower quartile of the nearest letters' feet, since a few of them may be raised."""
        feet = sorted(e[3] for e in sorted(self.standing, key=lambda e: abs(e[0] - x))[:6])
        return feet[3 * len(feet) // 4]
