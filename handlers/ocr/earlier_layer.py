"""Choosing, line by line, between a PDF's earlier invisible text and the new reading of it."""

import unicodedata
from collections.abc import Container, Sequence

import cv2
import numpy as np

from servekit.runtime import NDArray, TextLayer

from . import own_text
from .line import Line
from .reply import Json

_SURE_WORD = 0.9
_FEWEST_LETTERS = 5  # a shorter word may be another script's lookalike


def merge(layer: TextLayer, lines: Sequence[Json], known: Container[str]) -> list[Json]:
    """The lines of the page's new layer. `lines` are OCR's, and `known` its characters."""
    earlier = [word for word in layer.words if word.is_invisible and "\ufffd" not in word.text]
    words = [word for line in lines for word in line["words"]]
    centres = np.reshape([np.mean(word["box"], axis=0) for word in words], (-1, 2))
    kept, dropped = [], set[int]()
    for old in own_text.lines_of(earlier):
        low, high = old.box.min(axis=0), old.box.max(axis=0)
        near = np.flatnonzero(((centres >= low) & (centres <= high)).all(axis=1))
        over = [words[number] for number in near if _contains(old.box, centres[number])]
        if not _is_read(old, over, known):
            kept.append(_as_json(old))
            dropped.update(id(word) for word in over if not _adds_to(old, word))
    new = [n | {"words": [w for w in n["words"] if id(w) not in dropped]} for n in lines]
    new = [line for line in new if line["words"]]
    if not new:  # the page then stays as it is
        return []
    for line in kept:  # before the first line below it, which keeps the order of reading
        place = next((n for n, each in enumerate(new) if _top(each) > _top(line)), len(new))
        new.insert(place, line)
    return new


def _is_read(old: Line, over: Sequence[Json], known: Container[str]) -> bool:
    """Whether OCR is sure of the whole of an earlier line, and could have written its letters."""
    read = "".join(word["text"] for word in over)
    if _folded(read) == _folded(old.text):
        return True
    letters = [each for each in old.text if each.isalpha()]
    if not all(each in known for each in letters) or _scripts(old.text) - _scripts(read):
        return False
    is_sure = all(word["score"] >= _SURE_WORD for word in over)
    return is_sure and all(
        any(_overlap(each.box, word["box"]) for word in over) for each in old.known_words
    )


def _adds_to(old: Line, word: Json) -> bool:
    """Whether a new word should stay beside an earlier line, which may itself be wrong."""
    under = "".join(each.text for each in old.known_words if _overlap(each.box, word["box"]))
    is_doubtful = bool(_scripts(under or old.text) - _scripts(word["text"]) - {"LATIN"})
    is_short = sum(map(str.isalpha, word["text"])) < _FEWEST_LETTERS
    is_sure = word["score"] >= _SURE_WORD and not (is_doubtful and is_short)
    return is_sure and _folded(word["text"]) not in _folded(old.text)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace(" ", "")


def _scripts(text: str) -> set[str]:
    """A letter's name starts with its script, as in CYRILLIC SMALL LETTER A."""
    return {unicodedata.name(each, "?").split()[0] for each in _folded(text) if each.isalpha()}


def _contains(box: NDArray, point: NDArray) -> bool:
    return cv2.pointPolygonTest(box.astype(np.float32), point.tolist(), False) >= 0


def _overlap(one: NDArray, two: NDArray) -> bool:
    starts, ends = (
        np.maximum(np.min(one, 0), np.min(two, 0)),
        np.minimum(np.max(one, 0), np.max(two, 0)),
    )
    return bool((starts <= ends).all())


def _top(line: Json) -> float:
    return float(np.mean(line["box"], axis=0)[1])


def _as_json(line: Line) -> Json:
    words = [{"text": word.text, "box": word.box} for word in line.known_words]
    return {"text": line.text, "box": line.box, "words": words}
