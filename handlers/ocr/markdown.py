"""Writes a document's blocks as CommonMark, with GitHub's tables."""

import re
from collections.abc import Container, Iterator, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

from .line import is_unspaced

Json = dict[str, Any]

_SPECIAL = re.compile(r"[\\`*\[\]<>|~]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|(?<!\S)#")
_STARTS_A_BLOCK = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+=:]))")
_HYPHENATED = re.compile(r"\w+-\w+")
_LARGER, _BOLDER, _SAME_SIZE = 1.17, 1.3, 1.1
_MOST_HEADING_CHARACTERS = 160
_DEEPEST_HEADING = 4
_INDENT = 0.8  # in font sizes


def markdown(pages: Sequence[Sequence[Json]]) -> str:
    blocks = [block for page in pages for block in page]
    texts = [each for each in blocks if "lines" in each]
    pieces = (piece for each in texts for line in each["lines"] for piece in line)
    compounds = {word.casefold() for piece in pieces for word in _HYPHENATED.findall(piece)}
    _mark_headings(texts)
    parts: list[str] = []
    for is_list, group in groupby(_across_columns(blocks), _is_item):
        if is_list:
            parts += _lists(list(group), compounds)
        else:
            parts += [_table(e) if "rows" in e else _paragraph(e, compounds) for e in group]
    return "\n".join(f"{each}\n" for each in parts)


def _is_item(block: Json) -> bool:
    return bool(block.get("marker") and not block.get("level"))


def _length(block: Json) -> int:
    return sum(len(piece) for line in block["lines"] for piece in line)


def _mark_headings(blocks: Sequence[Json]) -> None:
    """A heading is short, and larger or bolder than most of the text. Each size is a level."""

    def usual(key: str) -> float:
        ranked, passed = sorted(blocks, key=lambda each: each[key]), 0
        half = sum(map(_length, blocks)) / 2
        return float(next((e[key] for e in ranked if (passed := passed + _length(e)) >= half), 1))

    size, weight, headings = usual("size"), usual("weight"), []
    for block in blocks:
        text = " ".join(piece for line in block["lines"] for piece in line)
        is_bold = block["weight"] > _BOLDER * weight and block["size"] * _SAME_SIZE > size
        is_title = (
            len(text) < _MOST_HEADING_CHARACTERS and sum(map(str.isalpha, text)) > len(text) / 2
        )
        stands_out = block["size"] > _LARGER * size or (is_bold and text[-1] not in ".,;")
        headings += [block] * (is_title and stands_out and block["marker"] != "-")
    level, largest = 0, float("inf")
    for block in sorted(headings, key=lambda each: -each["size"]):
        if block["size"] * _SAME_SIZE < largest:
            level, largest = min(level + 1, _DEEPEST_HEADING), block["size"]
        block["level"] = level


def _across_columns(blocks: Sequence[Json]) -> list[Json]:
    """Join a sentence that goes on in the next column, or on the next page."""
    joined: list[Json] = []
    for block in blocks:
        last = joined[-1] if joined else {}
        if all("lines" in each and not each.get("level") for each in (last, block)):
            ending, (first, *others) = last["lines"][-1], block["lines"]
            is_open = ending[-1][-1] not in ".!?:" and len(ending) + len(first) > 2
            if is_open and first[0][0].islower() and not block["marker"]:
                joined[-1] = last | {"lines": [*last["lines"][:-1], ending + first, *others]}
                continue
        joined.append(block)
    return joined


def _paragraph(block: Json, compounds: Container[str]) -> str:
    lines = [_unwrapped(each, compounds) for each in block["lines"]]
    if level := block.get("level"):
        return f"{'#' * level} {_escaped(' '.join(lines))}"
    return "  \n".join(map(_as_line, lines))


def _lists(items: Sequence[Json], compounds: Container[str]) -> Iterator[str]:
    """A viewer counts a list's items itself, so a number out of turn is written as text."""
    lines: list[str] = []
    stack: list[tuple[float, str]] = []  # the indent and marker of each item that this one is in
    for item in items:
        marker, before = item["marker"].strip(), None
        while stack and item["indent"] < stack[-1][0] + _INDENT:
            before = stack.pop()[1]
        text = _unwrapped([piece for line in item["lines"] for piece in line], compounds)
        is_out_of_turn = (
            before
            and before[:-1].isdigit()
            and marker != "-"
            and int(marker[:-1]) != int(before[:-1]) + 1
        )
        if is_out_of_turn:
            yield "\n".join(lines)
            yield _as_line(text)
            lines, stack = [], []
            continue
        text = text if marker == "-" else text.removeprefix(item["marker"])
        margin = " " * sum(len(each) + 1 for _, each in stack)
        # Only a list that starts at 1 may follow other text directly.
        lines += [""] * bool(lines and marker[:-1] not in ("", "1") and (before or "-") == "-")
        lines.append(f"{margin}{marker} {_as_line(text)}")
        stack.append((item["indent"], marker))
    yield from ["\n".join(lines)] * bool(lines)


def _unwrapped(pieces: Sequence[str], compounds: Container[str]) -> str:
    """A hyphen at a line's end stays only in a word that has one elsewhere too, or in a name."""

    def join(text: str, piece: str) -> str:
        if not (end := re.search(r"(\S*\w)[-\u00ad]$", text[-60:])):
            is_joined = re.search(r"\S[/\u2013\u2014]$", text[-2:]) or any(
                map(is_unspaced, text[-1] + piece[0])
            )
            return text + " " * (not is_joined) + piece
        word = _HYPHENATED.search(f"{end[1]}-{piece}")
        is_broken = end[1][-1].isalpha() and piece[0].islower() and "-" not in end[1]
        return (
            text[:-1] if is_broken and word and word[0].casefold() not in compounds else text
        ) + piece

    return reduce(join, pieces)


def _table(block: Json) -> str:
    """Markdown has one header row and no spans, so each column gets all the headings above it."""
    rows, depth = [list(row) for row in block["rows"]], block["header_rows"]
    for span in (each for each in block["spans"] if each["row"] < depth):
        row, first = rows[span["row"]], span["column"]
        if span["columns"] < len(row):
            row[first : first + span["columns"]] = [row[first]] * span["columns"]
    header = [" ".join(filter(None, (row[n] for row in rows[:depth]))) for n in range(len(rows[0]))]
    lines = [
        list(map(_escaped, header)),
        ["---"] * len(header),
        *(map(_escaped, e) for e in rows[depth:]),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


def _as_line(text: str) -> str:
    return _STARTS_A_BLOCK.sub(r"\1\\", _escaped(text))
