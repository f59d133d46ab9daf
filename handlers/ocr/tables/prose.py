"""Finds running text, so that a paragraph beside a table does not become one of its columns."""

from collections.abc import Iterator, Sequence

from .bounds import Bounds
from .phrases import MAX_ROW_PITCH, Phrase, in_levels, middle_of

_MIN_LINES = 3

# In units.
_MAX_PITCH = 1.9
_MAX_INDENT = 2.5
_MAX_GAP = 2.0  # between two paragraphs of a column


def running_text(phrases: Sequence[Phrase], unit: float) -> set[Phrase]:
    phrases = sorted(phrases, key=lambda each: each.middle)
    paragraphs = [each for each in _paragraphs(phrases, unit) if len(each) >= _MIN_LINES]
    in_paragraphs = {line for each in paragraphs for line in each}
    others = [each for each in phrases if each not in in_paragraphs]
    prose: set[Phrase] = set()
    for paragraph in paragraphs:
        if not prose.issuperset(paragraph) and not _is_cell(paragraph, others):
            prose.update(paragraph, _rest_of_column(paragraph, phrases, unit))
    return prose


def _paragraphs(phrases: Sequence[Phrase], unit: float) -> list[list[Phrase]]:
    """Chain the lines in which a sentence runs on, because its next word did not fit."""
    chains: list[list[Phrase]] = []
    for phrase in phrases:
        for chain in reversed(chains[-30:]):
            last = chain[-1]
            most = 1.25 * (last.middle - chain[-2].middle) if chain[1:] else _MAX_PITCH * unit
            is_below = unit / 2 < phrase.middle - last.middle < most
            if is_below and last.is_wordy and abs(phrase.left - last.left) < _MAX_INDENT * unit:
                width = max(each.right for each in [*chain, phrase]) - last.left
                is_midway = phrase.may_continue_a_sentence or _mostly_runs_on(chain)
                if is_midway and not last.has_room_for(phrase.words[0], width, unit):
                    chain.append(phrase)
                    break
        else:
            chains.append([phrase])
    return chains


def _mostly_runs_on(chain: Sequence[Phrase]) -> bool:
    """Some lines of a paragraph begin with a capital, but in a column of cells all do."""
    return 2 * sum(each.may_continue_a_sentence for each in chain) > len(chain)


def _is_cell(paragraph: Sequence[Phrase], others: Sequence[Phrase]) -> bool:
    """A wrapped cell has one row of a table beside it, and running text has none or several."""
    _, top, _, bottom = Bounds.around(paragraph)
    beside = in_levels(each for each in others if top < each.middle < bottom)
    rows = [e for e in beside if len(e) > 1 or not e[0].may_continue_a_sentence]
    if len(rows) != 1:
        return False
    places = [paragraph[0].middle, (top + bottom) / 2]
    if any(each.is_figure for each in rows[0]):  # else the row may be a table's heading
        places.append(paragraph[-1].middle)
    return min(abs(middle_of(rows[0]) - y) for y in places) < (bottom - top) / len(paragraph) / 3


def _rest_of_column(
    paragraph: Sequence[Phrase], phrases: Sequence[Phrase], unit: float
) -> Iterator[Phrase]:
    """The headings and short paragraphs above and below, where something stands beside them."""
    left, top, right, bottom = Bounds.around(paragraph)
    levels = in_levels(each for each in phrases if each.left < right and each.right > left)
    above = [each for each in reversed(levels) if each[0].middle < top]
    below = [each for each in levels if each[0].middle > bottom]
    for onwards, last in ((above, paragraph[0]), (below, paragraph[-1])):
        for phrase, *more in onwards:
            gap = max(phrase.top - last.bottom, last.top - phrase.bottom)
            is_within = left - unit < phrase.left and phrase.right < right + _MAX_INDENT * unit
            if more or gap > _MAX_GAP * unit or not is_within:
                break
            neighbours = (each for each in phrases if each.left > right or each.right < left)
            if any(abs(each.middle - phrase.middle) < MAX_ROW_PITCH * unit for each in neighbours):
                yield phrase
            last = phrase
