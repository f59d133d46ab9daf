"""Counts underscores by their ink. The recogniser merges two, and loses one on an underline."""

import re
from dataclasses import replace

import cv2
import numpy as np

from servekit.runtime import Image

from . import crops, geometry, ink
from .letters import HEIGHT, Letters
from .line import SURE, Line, Place

_NAME = re.compile(
    r"@|_|\w[./]\w.*[./]\w|\.[a-z]{2,4}\b"
)  # an address, a file's name or an identifier
_UNDERSCORE, _MAX_DEPTH = 0.76, 0.5  # in heights of a capital letter


def with_underscores(places: list[Place], letters: Letters) -> list[Place]:
    """An underscore is ink below the baseline, beyond any underline's, with none above it."""
    cap, (lefts, _, _, feet) = letters.cap, np.transpose(letters.standing)
    slope = np.polyfit(lefts, feet, 1)[0] if len(set(lefts)) > 4 else 0  # a box may be tilted
    matrix = np.array([[1, 0, 0], [slope, 1, np.median(feet - slope * lefts) - round(cap)]])
    size = letters.width, round((1 + _MAX_DEPTH) * cap) + 1
    level = cv2.warpAffine(
        letters.contrast, matrix, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    )
    depth, above = level[round(cap) + 1 :].sum(axis=0), level[: max(1, round(0.9 * cap))]
    # The letters on both sides show how much of the ink is an underline's.
    middles = np.sort([(each[0] + each[2]) // 2 for each in letters.standing])
    sides = np.searchsorted(middles, np.arange(letters.width)) + np.array([[-1], [0]])
    under = depth[middles[sides.clip(0, len(middles) - 1)]].max(axis=0)
    is_deep = (depth - np.maximum(under, np.median(depth))) / letters.strongest > 0.022 * cap
    is_gap = above.max(axis=0) < 0.4 * letters.strongest
    # Some typefaces leave a slit between two underscores.
    slit = np.ones((1, round(0.2 * cap) | 1), np.uint8)
    is_bar = cv2.morphologyEx((is_deep & is_gap)[None].astype(np.uint8), cv2.MORPH_CLOSE, slit)[0]
    edges = np.flatnonzero(np.diff(is_bar > 0, prepend=False, append=False)).reshape(-1, 2)
    bars = edges[np.diff(edges)[:, 0] > 0.55 * _UNDERSCORE * cap].tolist()
    # A dashed rule passes under some of the letters too, and so do the tops of the next line.
    if (
        not bars
        or np.mean(depth[middles] - np.median(depth[middles]) > 0.05 * cap * letters.strongest)
        > 0.15
    ):
        return places
    is_underlined = np.median(depth[middles]) > 0.02 * cap * letters.strongest
    pitch = (places[-1].x - places[0].x) * letters.width / (len(places) - 1)  # for monospace
    for start, end in bars:
        count, middle = (
            round((end - start) / max(_UNDERSCORE * cap, pitch)),
            (start + end) / 2 / letters.width,
        )
        is_after = [each.x > middle for each in places]
        first = last = is_after.index(True) if any(is_after) else len(places)
        while first and places[first - 1].character in " _":
            first -= 1
        while last < len(places) and places[last].character in " _":
            last += 1
        inked = np.flatnonzero(~is_gap)
        spaces = (
            start - inked[inked < start].max(initial=-HEIGHT),
            inked[inked >= end].min(initial=10**6) - end,
        )
        has_before, has_after = (each < max(0.27 * cap, pitch - 0.42 * cap) for each in spaces)
        before, read, after = (
            "".join(e.character for e in part)
            for part in (places[:first], places[first:last], places[last:])
        )
        is_name = _NAME.search(before.rpartition(" ")[2] + after.partition(" ")[0])
        is_hidden = read and is_name and has_before and has_after and count == 1
        if count > 3 or not (is_hidden or ("_" in read and not is_underlined)):
            continue  # such as a form's blank
        xs = (start + (np.arange(count) + 0.5) * (end - start) / count) / letters.width
        new = [Place("_", x) for x in xs.tolist()]
        new[:0] = [Place(" ", (start - 1) / letters.width)] * bool(before and not has_before)
        new += [Place(" ", (end + 1) / letters.width)] * bool(after and not has_after)
        places = [*places[:first], *new, *places[last:]]
    return places


def with_outer_underscores(page: Image, line: Line, letters: Letters) -> Line:
    """The detector may leave the underscores at a line's ends out of its box."""
    last, counts = len(line.places) - 1, []
    for number, side in ((0, -1), (last, 1)):
        is_clear = line.score >= SURE and line.places[number].character.isalnum()
        bounds = letters.bounds.get(number) if is_clear else None
        counts.append(_count_beyond(page, letters, bounds[1 + side], side) if bounds else 0)
    if sum(counts) + ("_" in line.text) < 2 or not any(counts):  # one alone is mostly a speck
        return line
    step = _UNDERSCORE * letters.cap / letters.width
    start, end = -counts[0] * step, 1 + counts[1] * step
    places = [
        *(Place("_", line.places[0].x - n * step) for n in range(counts[0], 0, -1)),
        *line.places,
        *(Place("_", line.places[-1].x + n * step) for n in range(1, counts[1] + 1)),
    ]
    places = [each._replace(x=(each.x - start) / (end - start)) for each in places]
    return replace(line, places=places, box=geometry.section(line.box, start, end))


def _count_beyond(page: Image, letters: Letters, edge: int, side: int) -> int:
    """Count up to two underscores on one side of a letter's edge. A form's blank is longer."""
    cap, foot = letters.cap, round(letters.baseline_near(edge))
    inner, outer = round(0.5 * cap), round(2.8 * cap)
    ends = sorted([(edge - side * inner) / letters.width, (edge + side * outer) / letters.width])
    taller = geometry.turned(geometry.section(geometry.turned(letters.box, 1), 0, 1.25), -1)
    grey = crops.cut_grey(
        page, geometry.section(taller, *ends), inner + outer, round(1.25 * HEIGHT)
    )
    is_ink = (
        cv2.absdiff(grey, np.full_like(grey, ink.quantile(grey, 0.5)))[:, ::side]
        > 0.3 * letters.strongest
    )
    depth = is_ink[foot + 1 : foot + round(_MAX_DEPTH * cap) + 1].sum(axis=0)
    is_bar = ((depth > 0) & (depth < 0.2 * cap))[inner:]
    if not is_bar[: round(0.4 * cap)].any() or (depth[: inner // 2] > 0).all():
        return 0
    length = int(np.flatnonzero(is_bar)[-1]) + 1
    is_alone = not is_ink[max(0, foot - round(cap)) : foot - 1, inner + 3 : inner + length].any()
    is_whole = is_bar[:length].mean() > 0.75 and 0.55 * cap < length < 2.4 * cap
    return (1 + (length > 1.3 * cap)) * bool(is_alone and is_whole)
