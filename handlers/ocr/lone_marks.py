"""Single digits and dashes, which the detector misses or boxes badly, found by their ink.

A lone mark is a spot of ink the size of a character, with clear paper around it, in a row that
holds legible text. It is read in a box of that row's height.
"""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import median

import cv2
import numpy as np
from PIL import ImageDraw, ImageFont
from PIL.Image import fromarray
from PIL.Image import new as new_image

from servekit.runtime import Image, NDArray

from . import crops, geometry, ink
from .letters import Letters
from .line import MIN_LONE_SCORE, SURE, Line, Place, is_wide
from .recognition import Recogniser
from .tiling import edge_colour

_LINE_HEIGHT = 32  # pixels; a page of larger print is reduced
_MAX_PIXELS = 16e6
_MAX_MARKS = 2000
_SIGNS = "\u2020\u2021\u00d7\u2713\u2714\u221a%"  # that may fill a table's cell
_MAX_LONE_ASPECT = 3  # a longer box holds a line
_MAX_PAPER_NOISE = 20  # of 255
_SLOPE_ERROR = 0.01  # a few short words give the rows' slope no more exactly

# In line heights.
_GAP = 0.35  # between the marks of one cell
_CLEARANCE = 0.4
_MARGIN = 0.3


def with_lone_marks(
    recogniser: Recogniser, page: Image, lines: Sequence[Line], angle: float
) -> list[Line]:
    """Add the lone marks, each in place of any short reading of the same spot."""
    if not any(line.is_legible for line in lines):
        lines = [line for line in lines if not _is_shape_in_photo(page, line)]
    along = [line for line in lines if math.cos(geometry.direction(line.box) - angle) > 0.95]
    sure = [line for line in along if line.is_legible or _is_sure_character(line)]
    if not (guides := sure or [line for line in along if len(line.text) == 1]):
        return list(lines)
    rows = np.array([geometry.bounds(line.box, angle) for line in guides])
    height = median(geometry.height(line.box) for line in guides)
    settled = [line for line in lines if line.is_legible or _is_line_shaped(line.box, height)]
    has_wide = any(is_wide(c) for line in sure for c in line.text)

    found = []
    for bounds, fill in _unread_spots(page, settled, height, angle):
        if (nearest := _row_of(bounds, rows)) is None:
            continue
        row = rows[nearest]
        if not sure and not _is_on_clear_paper(page, geometry.from_bounds(row, angle)):
            continue  # a photo has no text to go by, and many shapes
        line = _as_dash(page, bounds, fill, guides[nearest], angle) if sure else None
        if line := line or _as_character(recogniser, page, bounds, row, angle, has_wide):
            found.append(line)
    replaced = {
        old
        for old in set(lines).difference(settled)
        if any(geometry.contains(old.box, new.box.mean(axis=0)) for new in found)
    }
    return [line for line in lines if line not in replaced] + found


def _is_sure_character(line: Line) -> bool:
    return line.score >= SURE and line.text.isascii() and line.text.isalnum()


def _is_shape_in_photo(page: Image, line: Line) -> bool:
    """Whether a one-character reading is probably a shape in a photo, and not text.

    A long box is kept, as it may be a line in an unknown script, which needs its warning.
    """
    is_lone = len(line.text) == 1 and geometry.aspect(line.box) <= _MAX_LONE_ASPECT
    return is_lone and line.score < SURE and not _is_on_clear_paper(page, line.box)


def _is_line_shaped(box: NDArray, height: float) -> bool:
    return geometry.aspect(box) > _MAX_LONE_ASPECT and geometry.height(box) > height / 2


def _is_on_clear_paper(page: Image, box: NDArray) -> bool:
    crop = crops.cut(page, box, 48, 48)
    edges = np.concatenate([crop[0], crop[-1], crop[:, 0], crop[:, -1]])
    return bool(np.quantile(np.abs(edges - edge_colour(crop)), 0.9) < _MAX_PAPER_NOISE)


def _unread_spots(
    page: Image, settled: Sequence[Line], height: float, angle: float
) -> Iterator[tuple[NDArray, float]]:
    """Find the bounds of each isolated spot outside the settled lines, and its share of ink."""
    fewest = math.ceil(math.sqrt(page.width * page.height / _MAX_PIXELS))
    factor = max(fewest, int(height / _LINE_HEIGHT))
    height /= factor
    contrast = ink.contrast_with_paper(np.asarray(page.reduce(factor).convert("L")), height)
    covered = np.zeros_like(contrast)
    for line in settled:
        cv2.fillConvexPoly(covered, (line.box / factor).round().astype(np.int32), (1,))
    strongest = ink.quantile(contrast, 0.98, covered) if covered.any() else contrast.max()
    marks = ink.find_marks(contrast, 0.4 * float(strongest))

    x, y = marks.centres.astype(int).T
    is_small = np.maximum(marks.widths, marks.heights) <= 1.5 * height  # a table's rules are not
    is_free = is_small & (covered[y, x] == 0)
    free = np.append(False, is_free).astype(np.uint8).take(marks.labels)
    counts_as_small = np.append(False, is_small)
    gap = max(1, round(_GAP * height))
    joined = cv2.dilate(free, np.ones((max(1, gap // 2), gap), np.uint8))
    outlines, _ = cv2.findContours(joined, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    for outline in outlines[:_MAX_MARKS]:
        left, top, wide, tall = cv2.boundingRect(outline)
        ys, xs = np.nonzero(free[top : top + tall, left : left + wide])
        reach = round(_CLEARANCE * height)
        around = marks.labels[
            max(0, top - reach // 4) : top + tall + reach // 4,
            max(0, left - reach) : left + wide + reach,
        ]
        if len(xs) < 3 or np.count_nonzero(counts_as_small[around]) > 1.2 * len(xs):
            continue
        points = (np.column_stack([xs + left, ys + top]) + 0.5) @ geometry.rotation(angle)
        start, end = points.min(axis=0) - 0.5, points.max(axis=0) + 0.5
        yield factor * np.concatenate([start, end]), len(xs) / float(np.prod(end - start))


def _row_of(bounds: NDArray, rows: NDArray) -> int | None:
    """Return the index of the nearest line that is level with a spot."""
    x, y = (bounds[:2] + bounds[2:]) / 2
    heights, drifts = rows[:, 3] - rows[:, 1], _SLOPE_ERROR * np.abs(rows[:, 0] - x)
    slack = np.minimum(0.25 * heights + drifts, 0.4 * heights)
    level = np.flatnonzero(np.abs((rows[:, 1] + rows[:, 3]) / 2 - y) < slack)
    distances = np.maximum(rows[level, 0] - x, x - rows[level, 2])
    beside = np.where(distances > 0, distances, np.inf)  # a spot's own box is the last choice
    return int(level[np.argmin(beside)]) if len(level) else None


def _as_dash(page: Image, bounds: NDArray, fill: float, guide: Line, angle: float) -> Line | None:
    """Recognise a dash by its shape, as the recogniser reads a lone dash as the Chinese numeral."""
    row = geometry.bounds(guide.box, angle)
    height = row[3] - row[1]
    wide, tall = (bounds[2:] - bounds[:2]) / height
    if not (tall <= 0.2 and 1.4 * tall <= wide and 0.1 <= wide <= 1.3 and fill >= 0.6):
        return None
    letters = Letters(page, guide)
    foot = geometry.bounds(letters.box, angle)[1] + letters.scale * max(
        (e[3] for e in letters.standing), default=np.inf
    )
    if bounds[1] > foot - 0.03 * height:  # an underscore
        return None
    wide *= height / (letters.cap * letters.scale or height / 2)  # now in capitals' heights
    dash = "-" if wide < 0.62 else "\u2013" if wide < 0.92 else "\u2014"
    margin = _MARGIN * height
    box = geometry.from_bounds([bounds[0] - margin, row[1], bounds[2] + margin, row[3]], angle)
    return Line((), 1.0, box, known_text=dash)


def _as_character(
    recogniser: Recogniser, page: Image, bounds: NDArray, row: NDArray, angle: float, has_wide: bool
) -> Line | None:
    """`has_wide` tells whether the page has Chinese or Japanese."""
    left, top, right, bottom = bounds.tolist()
    tall, height = bottom - top, row[3] - row[1]
    if not (0.35 * height <= tall <= 1.1 * height and right - left <= 3 * height):
        return None
    middle, half, margin = (top + bottom) / 2, 0.75 * tall, 0.4 * tall
    box = geometry.from_bounds([left - margin, middle - half, right + margin, middle + half], angle)
    (line,) = recogniser.read(page, [box])
    is_sign = any(each.isalnum() or each in _SIGNS for each in line.text)
    is_plausible = is_sign and (has_wide or not is_wide(line.text))
    if line.score >= MIN_LONE_SCORE and is_plausible:
        return line
    may_be_dagger = not has_wide and is_wide(line.text) and tall > 1.5 * (right - left)
    if may_be_dagger and (dagger := _as_dagger(page, geometry.from_bounds(bounds, angle))):
        return Line((), 1.0, box, known_text=dagger)
    return _as_digit(recogniser, page, box) if line.text and right - left < tall else None


def _as_dagger(page: Image, box: NDArray) -> str | None:
    """A thin stem with one crossbar or two, which the recogniser reads as Chinese."""
    grey = crops.cut_grey(page, box, 16, 32)
    is_ink = cv2.absdiff(grey, np.full_like(grey, ink.quantile(grey, 0.7))) > 60
    bars = np.count_nonzero(np.diff(is_ink.mean(axis=1) > 0.7, prepend=False, append=False)) // 2
    has_stem = is_ink[:, 6:10].any(axis=1).mean() > 0.8 and not is_ink[[1, -2]][:, [1, -2]].any()
    return {1: "\u2020", 2: "\u2021"}.get(int(bars)) if has_stem else None


def _as_digit(recogniser: Recogniser, page: Image, box: NDArray) -> Line | None:
    """Read a mark between drawn digits. Alone, a dotted zero passes for a Chinese character."""
    crop = crops.cut(page, box, round(crops.natural_width(box, 48)), 48)[:, 8:-8]
    paper = edge_colour(crop).astype(int)
    strip = new_image("RGB", (crop.shape[1] + 136, 48), tuple(paper.tolist()))
    strip.paste(fromarray(crop), (68, 0))
    draw, colour = ImageDraw.Draw(strip), "black" if paper.mean() > 127 else "white"
    draw.text((68, 40), "25", colour, ImageFont.load_default(45), anchor="rs")
    draw.text((68 + crop.shape[1], 40), "43", colour, ImageFont.load_default(45), anchor="ls")
    (line,) = recogniser.skim(strip, [geometry.from_bounds([0, 0, *strip.size], 0)])
    digit = re.fullmatch(r"25 ?(\d) ?43", line.text)
    score = line.score ** len(line.places)  # about the mark's own, as the drawn digits are sure
    is_sure = score >= MIN_LONE_SCORE
    return Line([Place(digit[1], 0.5, score)], score, box) if digit and is_sure else None
