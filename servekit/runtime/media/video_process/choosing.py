"""Chooses the frames of a clip that a model must read, from a thumbnail of every frame."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.float32]  # mean levels from 0 to 255, by channel, row and column

_CELLS = 80  # along a thumbnail's longer side
_COARSE = 4  # cells along each side of a coarse cell
_NOTICEABLE = 10  # levels, in one cell. Noise and a codec's key frames stay below this.
_FAINT = 0.5  # levels, in one cell
_SUDDEN = 3  # times the change that was going on around a cell
_NEW = 1.5  # levels, in the mean over all the coarse cells, that no movement explains
_STRAIGHT = 0.7  # the cosine between a change and its next step, while a dissolve goes on
_HELD_SECONDS = 0.2


class Candidate(NamedTuple):
    number: int
    seconds: float
    thumbnail: Any  # Cells, where frames are chosen
    pixels: Any


def grid_for(width: int, height: int) -> tuple[int, int]:
    """A thumbnail's columns and rows."""
    side = max(2, max(width, height) / _CELLS)
    columns, rows = (_COARSE * max(1, round(each / side / _COARSE)) for each in (width, height))
    return columns, rows


def choose(frames: Iterable[Candidate], interval: float) -> Iterator[Candidate | None]:
    """Yield each frame that must be read, and None in place of each of the others."""
    read: _View | None = None  # the last frame that was chosen
    changes = _Changes()
    for view, following in pairwise(chain(map(_View, frames), [None])):
        assert view
        is_sudden = changes.is_sudden(view.cells)
        if read is None or read.cells.shape != view.cells.shape:
            is_chosen = True
        else:
            is_due = view.frame.seconds - read.frame.seconds >= interval - 1e-3
            is_held = (following.frame.seconds if following else math.inf) >= (
                view.frame.seconds + _HELD_SECONDS - 1e-3
            )
            is_chosen = _ends_a_change(read, view, following) or (
                (is_sudden or is_due or is_held) and _differ(view.cells, read.cells)
            )
        read = view if is_chosen else read
        yield view.frame if is_chosen else None


class _View:
    def __init__(self, frame: Candidate) -> None:
        self.frame, self.cells = frame, frame.thumbnail
        channels, rows, columns = self.cells.shape
        bands = self.cells.reshape(channels, rows // _COARSE, _COARSE, columns).sum(axis=2)
        self.coarse = bands.reshape(channels, rows // _COARSE, -1, _COARSE) @ _MEAN
        self.bounds: tuple[Cells, Cells] | None = None


_MEAN = np.full(_COARSE, _COARSE**-2, np.float32)


def _differ(one: Cells, other: Cells) -> bool:
    """Where most of the picture has no noise, the faint change from an 8 to a 6 counts too."""
    change = np.abs(one - other)
    return bool(change.max() > min(_NOTICEABLE, _FAINT + _NOTICEABLE * np.quantile(change, 0.8)))


def _ends_a_change(read: _View, view: _View, following: _View | None) -> bool:
    """Whether a frame shows a new picture, which the next frame brings out no further. That is
    the first frame after a cut, and the last of a fade or a dissolve."""
    read.bounds = read.bounds or _bounds(read.coarse)
    if _outside(view.coarse, read.bounds).mean() < _NEW:
        return False
    if following is None or following.cells.shape != view.cells.shape:
        return True
    change, step = (view.coarse - read.coarse).ravel(), (following.coarse - view.coarse).ravel()
    return bool(change @ step <= _STRAIGHT * math.sqrt((change @ change) * (step @ step)))


class _Changes:
    """Finds what appears in a part of the picture, such as a caption or an inset."""

    def __init__(self) -> None:
        self._before: Cells | None = None
        self._going_on: Cells | None = None  # how much each cell has been changing

    def is_sudden(self, cells: Cells) -> bool:
        before, self._before = self._before, cells
        if before is None or before.shape != cells.shape:
            self._going_on = None
            return False
        change = np.abs(cells - before).max(axis=0)
        going_on = np.zeros_like(change) if self._going_on is None else self._going_on
        self._going_on = np.maximum(change, going_on / 2)
        if not (change > _SUDDEN * going_on + _NOTICEABLE).any():
            return False
        if going_on.max() < _NOTICEABLE:  # in a still picture, even a changed digit counts
            return True
        is_sudden = change > _SUDDEN * _around(going_on, np.maximum) + _NOTICEABLE
        return bool(
            is_sudden.any()
            and _outside(cells, _bounds(before))[:, is_sudden].max() > 2 * _NOTICEABLE
        )


def _bounds(cells: Cells) -> tuple[Cells, Cells]:
    """The levels that each cell could take if the picture moved by up to a cell."""
    return _around(cells, np.minimum), _around(cells, np.maximum)


def _outside(cells: Cells, bounds: tuple[Cells, Cells]) -> Cells:
    low, high = bounds
    return np.abs(cells - np.minimum(np.maximum(cells, low), high))


def _around(cells: Cells, extreme: np.ufunc) -> Cells:
    """The extreme of each cell and its eight neighbours."""
    for _ in range(2):
        own, cells = cells, cells.copy()
        extreme(cells[..., 1:], own[..., :-1], out=cells[..., 1:])
        extreme(cells[..., :-1], own[..., 1:], out=cells[..., :-1])
        cells = cells.swapaxes(-1, -2)
    return cells
