"""Corrects a line from the shapes of its ink, where the recogniser's answer turns on a pixel of
its crop: raised digits, dashes, underscores, and the letter O among digits."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from servekit.runtime import Image

from . import geometry
from .letters import Letters
from .line import Line, Place, is_wide
from .underscores import with_outer_underscores, with_underscores

_MAX_ASPECT = 200
_MIN_SCORE = 0.85
_RAISED = str.maketrans(
    "0123456789", "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079"
)
_CODE = re.compile(
    r"(?=.*\d)(?=.*(\d[A-Z]+\d|[A-Z]\d+[A-Z]|\dO|O\d|\b[A-Z]\d{3}))[-/0-9A-Za-z]+\W?"
)
_MAY_HAVE_UNDERSCORES = re.compile(r"[_@/]|\.[a-z]")
_DOUBTFUL = 0.5  # the score of a character that may as well be its lookalike

# In heights of a capital letter.
_EN_DASH = 0.63
_MIN_RAISE = 0.27
_WIDE_ZERO = 1.22  # times the other digits' width


def corrected(page: Image, line: Line) -> Line:
    is_readable = line.score >= _MIN_SCORE and geometry.aspect(line.box) <= _MAX_ASPECT
    if not (is_readable and line.places[1:]) or is_wide(line.text[0]):
        return line
    places, letters = list(line.places), Letters(page, line)
    if not (letters.standing and letters.is_crisp):
        return replace(line, places=list(_with_doubts(places)))
    places = _with_wide_zeros(_with_dashes(_with_raised(places, letters), letters), letters)
    if _MAY_HAVE_UNDERSCORES.search(line.text):
        places = with_underscores(places, letters)
    return with_outer_underscores(page, replace(line, places=list(_with_doubts(places))), letters)


def _with_raised(places: list[Place], letters: Letters) -> list[Place]:
    """A raised digit begins or ends its word."""
    raised = {
        n
        for n, e in letters.bounds.items()
        if places[n].character.isdecimal() and _is_raised(e, letters)
    }
    plain = [each.character.isalnum() and n not in raised for n, each in enumerate(places)]
    words = np.cumsum([each.character.isspace() for each in places]).tolist()
    for number in raised:
        own = [n for n, word in enumerate(words) if word == words[number] and plain[n]]
        if not own or own[-1] < number or (number < own[0] and places[own[0]].character.isalpha()):
            places[number] = places[number]._replace(
                character=places[number].character.translate(_RAISED)
            )
    return places


def _is_raised(bounds: list[int], letters: Letters) -> bool:
    left, top, right, bottom = bounds
    if not 0.4 * letters.cap < bottom - top < 0.88 * letters.cap or right - left > 0.95 * (
        bottom - top
    ):
        return False
    baseline = round(letters.baseline_near(left))
    # A faint digit may have lost its lower half.
    below = letters.contrast[bottom + 2 : baseline, left + 2 : max(right, left + 3)]
    is_clear = below.size > 0 and below.max() < 0.25 * letters.strongest
    return (
        is_clear
        and top < baseline - 0.93 * letters.cap
        and baseline - bottom > _MIN_RAISE * letters.cap
    )


def _with_dashes(places: list[Place], letters: Letters) -> list[Place]:
    """Between two digits, an en dash is wider than they are, and a hyphen never is."""
    for number in range(1, len(places) - 1):
        before, dash, after = (each.character for each in places[number - 1 : number + 2])
        around = "".join(each.character for each in places[max(0, number - 6) : number + 7])
        is_range = (
            before.isdigit()
            and after.isdigit()
            and not re.search(r"[-\u2013]\d+-|(?<!\d)(\d{3}|\d{5})-\d{4}", around)
        )
        if dash == "-" and is_range:
            start, end = (round(places[number + step].x * letters.width) for step in (-1, 1))
            foot = round(letters.baseline_near(start))
            band = letters.contrast[max(0, foot - round(letters.cap)) : foot, start:end]
            tall = (band > 0.35 * letters.strongest).sum(axis=0)
            wide = max(map(len, ((tall > 0) & (tall < 0.25 * letters.cap)).tobytes().split(b"\0")))
            digits = [
                e[2] - e[0] for n, e in letters.bounds.items() if places[n].character in "0235689"
            ]
            if wide > max(_EN_DASH * letters.cap, min(digits, default=0), 0.39 * (end - start)):
                places[number] = places[number]._replace(character="\u2013")
    return places


def _with_wide_zeros(places: list[Place], letters: Letters) -> list[Place]:
    """In most typefaces, a ring that is much wider than the digits is the letter O."""
    whole = {n: e[2] - e[0] for n, e in letters.bounds.items() if e[3] - e[1] > 0.9 * letters.cap}
    zeros = {n: width for n, width in whole.items() if places[n].character == "0"}
    digits = [width for n, width in whole.items() if places[n].character in "2345689"]
    usual = max(digits, default=min(zeros.values(), default=0))
    for number, width in zeros.items():
        if width > _WIDE_ZERO * usual and 0.85 * letters.cap < width < 1.1 * letters.cap:
            before, after = (
                "".join(e.character for e in side) for side in (places[:number], places[number:])
            )
            word = before.rpartition(" ")[2] + after.partition(" ")[0]
            is_letter = any(map(str.isupper, word)) or places[number].score < 0.9
            places[number] = Place("O" if is_letter else "0", places[number].x, _DOUBTFUL)
    return places


def _with_doubts(places: list[Place]) -> Iterator[Place]:
    """In a code of letters and digits, the recogniser can't tell a zero from the letter O."""
    for _, group in groupby(places, lambda each: each.character.isspace()):
        word = list(group)
        is_code = _CODE.fullmatch("".join(each.character for each in word))
        for each in word:
            yield (
                each._replace(score=min(each.score, _DOUBTFUL))
                if is_code and each.character in "0O"
                else each
            )
