"""Finds the parts of a page that may be tables: grids, stacks of rules, and aligned lines."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from .bounds import Bounds
from .phrases import MAX_ROW_PITCH, Level, Phrase, in_levels, middle_of
from .rules import Rule, Rules

_PITCH_SLACK = 1.15
_FULL = 0.8  # of a table's width, for a rule that crosses it
_CAPTION = re.compile(
    r"(?:Tab|TAB|Fig|FIG|Exhibit|Cuadro|Quadro|\u8868)\w*\.? ?[A-Z]{0,3}[-.]?[\dIVX]+\b"
)
_MANY_WORDS = 8


class Area(NamedTuple):
    levels: list[Level]
    frame: Bounds | None = None  # of its rules, if they form a grid


def grids(phrases: Sequence[Phrase], rules: Rules) -> Iterator[Area]:
    """Smallest first, so that a frame around the page does not swallow a table."""
    unit = rules.unit
    for grid in sorted(rules.grids, key=lambda e: (e.right - e.left) * (e.bottom - e.top)):
        inner = grid.grown(-unit / 2)
        if inner.bottom - inner.top < unit or not (down := rules.down_within(inner)):
            continue
        levels = _trimmed(in_levels(filter(grid.holds, phrases)), rules, is_framed=True)
        if len(levels) < 2:
            continue
        top, bottom = middle_of(levels[0]), middle_of(levels[-1])
        across = [e.place for e in rules.across_within(grid.grown(unit))]
        if any(e.cover(top, bottom) > 0.5 for e in down):
            others = [each.middle for each in phrases if grid.holds(each)]
            above = [y for y in across if y < top and any(e < y for e in others)]
            below = [y for y in across if y > bottom and any(e > y for e in others)]
            yield Area(
                levels,
                grid._replace(
                    top=max(above, default=grid.top), bottom=min(below, default=grid.bottom)
                ),
            )


def stacks(phrases: Sequence[Phrase], rules: Rules) -> Iterator[Area]:
    """Lines between rules of one length, with any aligned lines that go on beyond those."""
    unit, by_ends = rules.unit, list[list[Bounds]]()
    for rule in rules.across_within(Bounds.around(phrases).grown(2 * unit)) if phrases else ():
        for left, right in _long_pieces(rule, unit):
            alike = (
                e for e in by_ends if max(abs(e[0].left - left), abs(e[0].right - right)) < unit
            )
            if (stack := next(alike, None)) is None:
                by_ends.append(stack := [])
            stack.append(Bounds(left, rule.place, right, rule.place))
    for stack in sorted((e for e in by_ends if e[1:]), key=lambda e: e[0].left - e[0].right):
        left, right, ys = stack[0].left - unit, stack[0].right + unit, [e.top for e in stack]
        if any(
            p.left < x < p.right and ys[0] < p.middle < ys[1]
            for p in phrases
            for x in (left, right)
        ):
            ys = ys[1:]
        levels = in_levels(e for e in phrases if left < e.left and e.right < right)
        bands = [[e for e in levels if a < middle_of(e) < b] for a, b in pairwise(ys)]
        runs = _runs(levels, unit)
        kinds = [
            _is_tabular(e, right - left, b - a, unit)
            for e, (a, b) in zip(bands, pairwise(ys), strict=True)
        ]
        for is_tabular, group in groupby(zip(kinds, bands, strict=True), lambda pair: pair[0]):
            if is_tabular and (inside := [level for _, band in group for level in band]):
                beyond = [e for run in runs if any(e in inside for e in run) for e in run]
                for part in _at_repeated_headers(
                    [e for e in levels if e in inside or e in beyond], ys
                ):
                    yield from _sections(part, rules)


def aligned(phrases: Sequence[Phrase], rules: Rules) -> Iterator[Area]:
    for run in _runs(in_levels(phrases), rules.unit):
        yield from _sections(run, rules)


def _sections(levels: list[Level], rules: Rules) -> Iterator[Area]:
    """Part the rows at a rule below which the columns differ, as a receipt's totals do."""
    parts: list[list[Level]] = []
    for band in _bands(levels := _trimmed(levels, rules), _full_rules(levels, rules)):
        if parts and not (_runs_across(band, parts[-1]) or _runs_across(parts[-1], band)):
            parts[-1] += band
        else:
            parts.append(band)
    return (Area(_trimmed(each, rules) if parts[1:] else each) for each in parts)


def _runs_across(levels: Sequence[Level], others: Sequence[Level]) -> bool:
    """Whether most of some rows' labels cross a column in which other rows have amounts."""
    own, theirs = ([e for e in each if e[1:] and e[-1].is_amount] for each in (levels, others))
    xs = [each.centre for row in theirs for each in row[1:] if each.is_amount]
    crossing = sum(
        any(e.left < x < e.right for e in row if not e.is_figure for x in xs) for row in own
    )
    return crossing > max(1, len(own) / 3)


def _at_repeated_headers(levels: list[Level], ys: Sequence[float]) -> Iterator[list[Level]]:
    """Part two tables, if the first heading comes again just above a rule."""
    bands, start = [bisect(ys, middle_of(each)) for each in levels], 0
    headings = [
        n for n in range(len(levels) - 1) if bands[n] != bands[n + 1] and len(levels[n]) > 2
    ]
    for number in headings[1:]:
        if (
            levels[number][0].text == levels[headings[0]][0].text
            and levels[number][0].text.isalpha()
        ):
            end = number
            while (
                end > start
                and len(levels[end - 1]) < 3
                and levels[end - 1][0].left > levels[number][0].right
            ):
                end -= 1
            yield levels[start:end]
            start = end
    yield levels[start:]


def _long_pieces(rule: Rule, unit: float) -> Iterator[tuple[float, float]]:
    pieces = list(rule.pieces[:1])
    for start, end in rule.pieces[1:]:
        pieces.append((pieces.pop()[0] if start - pieces[-1][1] < unit / 2 else start, end))
    return (each for each in pieces if each[1] - each[0] > 8 * unit)


def _is_tabular(band: Sequence[Level], width: float, height: float, unit: float) -> bool:
    if all(len(each) == 1 for each in band) and height > (1.5 * len(band) + 1.5) * unit:
        return False  # the space between two tables
    long = sum(any(e.is_wordy and e.right - e.left > 0.7 * width for e in each) for each in band)
    is_close = all(middle_of(b) - middle_of(a) < 5 * unit for a, b in pairwise(band))
    has_rows = len(band) < 4 or 3 * sum(len(each) > 1 for each in band) >= len(band)
    return is_close and has_rows and long <= len(band) / 8 and not any(map(_is_caption, band))


def _is_caption(level: Level) -> bool:
    return len(level) < 3 and bool(_CAPTION.match(level[0].text)) and not level[-1].text.isdigit()


def _runs(levels: Sequence[Level], unit: float) -> list[list[Level]]:
    """Group the lines that keep one another's gaps clear. A section's heading need not."""
    runs: list[list[Level]] = [[]]
    for number, level in enumerate(levels):
        run, following = runs[-1], levels[number + 1 : number + 2]
        is_near = bool(run) and middle_of(level) - middle_of(run[-1]) < MAX_ROW_PITCH * unit
        if (
            is_near
            and not _is_caption(level)
            and (_fits(level, run) or _is_section(level, run, following, unit))
        ):
            run.append(level)
        else:
            runs.append([] if _is_caption(level) else [level])
    return [run for run in runs if sum(len(each) > 1 for each in run) > 1]


def _gaps(level: Level) -> list[tuple[float, float]]:
    return [(before.right, after.left) for before, after in pairwise(level)]


def _fits(level: Level, run: Sequence[Level]) -> bool:
    """Whether a level leaves clear about half of the gaps in most of the latest rows."""

    def share_clear(row: Level) -> float:
        covered = (any(p.left < a and b < p.right for p in level) for a, b in _gaps(row))
        return 1 - sum(covered) / (len(row) - 1)

    rows = [each for each in run if len(each) > 1][-5:]
    least = 0.5 if len(level) > 1 else 1
    return 2 * sum(share_clear(row) >= least for row in rows) >= len(rows)


def _is_section(
    level: Level, run: Sequence[Level], following: Sequence[Level], unit: float
) -> bool:
    """Whether a lone phrase stands between two rows whose figures line up."""
    if not following or len(level) > 1 or not len(run[-1]) == len(following[0]) > 2:
        return False
    pairs = zip(run[-1][1:], following[0][1:], strict=True)
    is_near = middle_of(following[0]) - middle_of(level) < MAX_ROW_PITCH * unit
    return is_near and all(b.is_value and a.left < b.right and b.left < a.right for a, b in pairs)


def _body(levels: Sequence[Level]) -> Bounds:
    widest = max(map(len, levels))
    return Bounds.around(each for level in levels if 2 * len(level) > widest for each in level)


def _full_rules(levels: Sequence[Level], rules: Rules) -> list[float]:
    if not levels:
        return []
    reach, body = (
        Bounds.around(e for level in levels for e in level).grown(1.5 * rules.unit),
        _body(levels),
    )
    return [e.place for e in rules.across_within(reach) if e.cover(body.left, body.right) > _FULL]


def _bands(levels: Sequence[Level], ys: Sequence[float]) -> list[list[Level]]:
    return [list(group) for _, group in groupby(levels, lambda each: bisect(ys, middle_of(each)))]


def _trimmed(levels: list[Level], rules: Rules, is_framed: bool = False) -> list[Level]:
    """Without the caption above and the notes below."""
    if len(rows := [each for each in levels if len(each) > 1]) < 2:
        return []
    body, bands = _body(rows), _bands(levels, ys := _full_rules(levels, rules))
    while bands[1:] and _is_aside(bands[0], bands, body, ys, is_framed):
        del bands[0]
    while bands[1:] and _is_aside(bands[-1], bands, body, ys, is_framed):
        del bands[-1]
    levels = [level for band in bands for level in band]
    if is_framed or len(full := [n for n, level in enumerate(levels) if len(level) > 1]) < 2:
        return levels
    first, last = _ends(levels, full)
    has_top, has_foot = (
        bool(ys) and e
        for e in (
            min(ys, default=0) < middle_of(levels[0]),
            max(ys, default=0) > middle_of(levels[-1]),
        )
    )
    return levels[0 if has_top else first : None if has_foot else last + 1]


def _is_aside(
    band: Sequence[Level],
    bands: Sequence[Sequence[Level]],
    body: Bounds,
    ys: Sequence[float],
    is_framed: bool,
) -> bool:
    """Whether the lines between two rules, or beyond the last one, are no part of the table."""
    phrases = [each for level in band for each in level]
    is_long = any(
        len(e.words) >= _MANY_WORDS and e.right - e.left > (body.right - body.left) / 2
        for e in phrases
    )
    is_lone = all(len(level) == 1 for level in band)
    if _is_caption(band[0]) or (is_lone and (is_long or band[0][0].words[0].text.endswith(":"))):
        return True
    if is_framed or ys[0] < phrases[0].middle < ys[-1]:
        return False
    widest = max(len(level) for each in bands for level in each)
    is_sparse = all(
        len(level) <= max(1, widest / 3) or level[0].text.endswith(":") for level in band
    )
    return is_lone or (
        len(band) < max(map(len, bands)) and (is_sparse or (is_long and band is bands[-1]))
    )


def _ends(levels: Sequence[Level], full: Sequence[int]) -> tuple[int, int]:
    """Where no rule ends a table, lone phrases belong to it if they are spaced as its rows are."""
    first, last = full[0], full[-1]
    pitches = [middle_of(b) - middle_of(a) for a, b in pairwise(levels)]
    usual = _PITCH_SLACK * sorted(pitches[first:last])[3 * (last - first) // 4]
    while last + 1 < len(levels) and pitches[last] < usual:
        below = levels[last + 1][0]
        if below.words[0].text.endswith(":") or not _fits([below], levels[first : last + 1]):
            break
        last += 1
    # A title starts at the table's left. A heading's first line does not.
    stub_ends = max(
        levels[n][0].right for n in full if levels[n][0].left < levels[full[-1]][1].left
    )
    while first and pitches[first - 1] < usual and levels[first - 1][0].left > stub_ends:
        first -= 1
    return first, last
