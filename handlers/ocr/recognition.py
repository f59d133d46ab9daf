"""Boxes to lines of text."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from servekit.runtime import Image, NDArray, Network

from . import crops, geometry
from .line import Line

_MIN_STEPS_PER_CHARACTER = 1.3  # with fewer, some were probably dropped
_ROOMY = 1.05
_BATCH_WIDTH = 512
# Attention's cost grows with the square of the width, so a longer line is read in pieces.
_MAX_ASPECT = 60
_OVERLAP = 0.125


class Recogniser:
    def __init__(self, network: Network, height: int, characters: list[str]) -> None:
        self._network = network
        self._height = height
        self.characters = characters  # by class; CTC's blank is the first

    def read(self, page: Image, boxes: Sequence[NDArray]) -> list[Line]:
        return self.reconsider(page, self.skim(page, boxes))

    def skim(self, page: Image, boxes: Sequence[NDArray]) -> list[Line]:
        """Read each box squeezed."""
        return self._read(page, boxes, lambda box: crops.squeezed_width(page, box, self._height))

    def reconsider(self, page: Image, lines: Sequence[Line]) -> list[Line]:
        """Read the crowded ones again, with more room."""
        doubtful = [line for line in lines if line.is_crowded]
        boxes = [line.box for line in doubtful]
        again = self._read(page, boxes, lambda box: _ROOMY * crops.natural_width(box, self._height))
        better = {
            old: new
            for old, new in zip(doubtful, again, strict=True)
            if new.score > old.score or len(new.text) > len(old.text)
        }
        return [better.get(line, line) for line in lines]

    def _read(
        self, page: Image, boxes: Sequence[NDArray], width_of: Callable[[NDArray], float]
    ) -> list[Line]:
        pieces = [_pieces(box) for box in boxes]
        by_width: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, each in enumerate(pieces):
            width = crops.standard_width(max(map(width_of, each)))
            by_width[width] += [(number, piece) for piece in range(len(each))]

        steps: list[list[NDArray]] = [[] for _ in boxes]  # rows of (score, class)
        for width, waiting in by_width.items():
            while waiting:
                # A power of two, since the engine keeps code for each shape that it meets.
                count = 2 ** int(math.log2(max(1, min(len(waiting), _BATCH_WIDTH // width))))
                batch, waiting = waiting[:count], waiting[count:]
                pixels = [crops.cut(page, pieces[n][p], width, self._height) for n, p in batch]
                outputs = np.concatenate(self._network(np.stack(pixels)), axis=-1)
                for (number, _), output in zip(batch, outputs, strict=True):
                    steps[number].append(output)
        return [self._decode(_joined(each), box) for each, box in zip(steps, boxes, strict=True)]

    def _decode(self, steps: NDArray, box: NDArray) -> Line:
        """CTC: a character lasts until the class changes, and blanks only part characters."""
        classes = steps[:, 1].astype(int)
        starts = np.flatnonzero(np.diff(classes, prepend=-1))
        scores = np.maximum.reduceat(steps[:, 0], starts)[classes[starts] > 0]
        text = " ".join("".join(self.characters[each] for each in classes[starts]).split())
        is_crowded = len(steps) < _MIN_STEPS_PER_CHARACTER * len(text)
        return Line(text, float(scores.mean()) if text else 0.0, box, is_crowded)


def _pieces(box: NDArray) -> list[NDArray]:
    """Equal pieces, each of which shares _OVERLAP of its width with the next."""
    aspect = geometry.width(box) / max(1.0, geometry.height(box))
    count = max(1, math.ceil((aspect / _MAX_ASPECT - _OVERLAP) / (1 - _OVERLAP)))
    share = 1 / (count - (count - 1) * _OVERLAP)
    starts = [number * share * (1 - _OVERLAP) for number in range(count)]
    return [geometry.section(box, start, start + share) for start in starts]


def _joined(pieces: Sequence[NDArray]) -> NDArray:
    """Neighbours are joined where both read a blank, so that no character is lost or doubled."""
    steps = pieces[0]
    for piece in pieces[1:]:
        shared = round(len(piece) * _OVERLAP)
        blank = (steps[-shared:, 1] == 0) & (piece[:shared, 1] == 0)
        off_centre = np.abs(np.arange(shared) - shared / 2) / shared
        seam = int(np.argmax(np.convolve(blank, [1, 2, 1], "same") - 4 * off_centre))
        steps = np.concatenate([steps[: len(steps) - shared + seam], piece[seam:]])
    return steps
