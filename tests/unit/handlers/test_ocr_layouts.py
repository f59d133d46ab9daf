"""Tables and Markdown keep every word, however a page is laid out."""

import random
import re
from collections import Counter

import pytest
from PIL import Image, ImageDraw

from handlers.ocr import geometry
from handlers.ocr.layout import in_rows
from handlers.ocr.line import Line, Word
from handlers.ocr.markdown import markdown
from handlers.ocr.page import Page

TEXTS = ["Total", "rent", "of", "12", "3.50", "1,200", "2019", "$", "(a)", "-", "Note:", "Table 2"]


def scattered(rng):
    """Words near a grid, with some of its rules."""
    image, lines = Image.new("L", (640, 400), 255), []
    width, pitch, jitter = (
        rng.choice([40, 70, 120]),
        rng.choice([14, 20, 34]),
        rng.choice([0, 3, 12]),
    )
    fill, ruled = rng.choice([0.4, 0.8, 1]), rng.choice([0, 0.3, 0.9, 1])
    for top in range(20, rng.randint(60, 360), pitch):
        for left in range(20, rng.randint(100, 520), width):
            for end in ((left + width, top), (left, top + pitch)):
                if rng.random() < ruled:
                    ImageDraw.Draw(image).line([(left, top), end], 0)
            x, y, words = left + 3 + rng.uniform(0, jitter), top + 1 + rng.uniform(0, jitter), []
            for text in rng.choices(TEXTS, k=rng.choice([1, 1, 1, 2, 5]) * (rng.random() < fill)):
                box = geometry.from_bounds([x, y + 2, x := x + 4 * len(text), y + 10], 0)
                words.append(Word(text, 1, box, 10, rng.random() < 0.1))
                x += rng.choice([2, 3, 7])
            if words:
                box = geometry.from_bounds([words[0].box[0, 0], y, x, y + 12], 0)
                lines.append(
                    Line((), 1, box, known_text=" ".join(e.text for e in words), known_words=words)
                )
    return Page(image.size, image, in_rows(lines, 0), 0, {})


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_no_word_is_lost_and_no_two_cells_overlap(first):
    for seed in range(first, first + 100):
        page = scattered(random.Random(seed)).as_json(False, True, True)
        written = Counter(re.findall(r"\w+", markdown([page["blocks"]])))
        assert not Counter(re.findall(r"\w+", page["text"])) - written, seed
        for table in page["tables"]:
            rows, covered = table["rows"], Counter()
            for span in table["spans"]:
                first_cell, *others = [
                    (span["row"] + y, span["column"] + x)
                    for y in range(span["rows"])
                    for x in range(span["columns"])
                ]
                covered.update([first_cell, *others])
                assert not any(rows[y][x] for y, x in others), seed
            assert max(covered.values(), default=1) == 1, seed
