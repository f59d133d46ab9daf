"""format=markdown, checked with a CommonMark parser."""

import random
import re

import pytest
from markdown_it import MarkdownIt

from handlers.ocr.markdown import markdown
from tests import pdfs

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
BOLD = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold>>"
PIECES = [
    *"\\`*_[]()<>|~#!-+=:&;.1 a",
    *("  ", "&amp;", "<b>", "](x)", "1.", "2)", "---", "```", "http://a.b", "<!--", "**", "a_b"),
]
REPORT = [
    (b"C", 20, 30, 370, "Harbour report"),
    (b"F", 10, 30, 345, "The ferry carried more passengers than in any earlier sum-"),
    (b"F", 10, 30, 333, "mer, and the well-known pier was repaired. It is now a well-"),
    (b"F", 10, 30, 321, "known sight."),
    (b"C", 10, 30, 296, "What was bought"),
    (b"F", 10, 30, 276, "1. Ropes for the <b>north</b> berth"),
    (b"F", 10, 45, 263, "- Thick ones"),
    (b"F", 10, 30, 250, "2. Paint"),
    *(
        (b"F", 10, 30 + 110 * x, 215 - 16 * y, text)
        for y, row in enumerate(
            [["Item", "Cost", "Paid"], ["Rope", "12.50", "10.00"], ["Paint", "7.25", "7.25"]]
        )
        for x, text in enumerate(row)
    ),
    (b"F", 10, 30, 130, "# 5 is the berth for the winter."),
]
HTML = """<h1>Harbour report</h1>
<p>The ferry carried more passengers than in any earlier summer, and the well-known pier was
repaired. It is now a well-known sight.</p> <h2>What was bought</h2>
<ol><li>Ropes for the &lt;b&gt;north&lt;/b&gt; berth<ul><li>Thick ones</li></ul></li>
<li>Paint</li></ol>
<table><thead><tr><th>Item</th><th>Cost</th><th>Paid</th></tr></thead><tbody>
<tr><td>Rope</td><td>12.50</td><td>10.00</td></tr><tr><td>Paint</td><td>7.25</td><td>7.25</td></tr>
</tbody></table><p># 5 is the berth for the winter.</p>"""


def squeezed(html):
    return re.sub(r" ?(<[^>]*>) ?", r"\1", " ".join(html.split()))


@pytest.mark.parametrize("layer", ["ignore", "auto"])
def test_a_report_keeps_its_headings_paragraphs_lists_and_table(read, layer):
    shown = (
        b"BT /%b %d Tf %d %d Td (%b) Tj ET\n" % (*each[:4], each[4].encode()) for each in REPORT
    )
    reply = read(
        pdfs.pdf(b"".join(shown), BOLD, size=(420, 400)), format="markdown", text_layer=layer
    )
    assert squeezed(PARSER.render(reply["document"]["text"])) == squeezed(HTML)
    assert set(reply["pages"][0]) <= {"number", "width", "height", "lines", "source"}


def texts_in(written):
    tokens = PARSER.parse(written)
    inline = [child for each in tokens if each.type == "inline" for child in each.children]
    assert {each.type for each in inline} <= {"text", "hardbreak"}, written
    kinds = {each.type.removesuffix("_open") for each in tokens if each.nesting > 0}
    return [each.content for each in inline if each.content], kinds


def block(*lines, marker=None, size=10):
    return {"lines": [[e] for e in lines], "marker": marker, "indent": 0, "size": size, "weight": 1}


def test_text_that_looks_like_markdown_or_html_stays_text():
    rng = random.Random(0)
    for _ in range(2000):
        a, b = (
            " ".join("".join(rng.choices(PIECES, k=rng.randint(1, 6))).split()) or "a" for _ in "ab"
        )
        assert texts_in(markdown([[block(a, b)]])) == ([a, b], {"paragraph"})
        assert texts_in(markdown([[block(a, marker="-")]])) == (
            [a],
            {"bullet_list", "list_item", "paragraph"},
        )
        table = {"rows": [[a, b], [b, a]], "header_rows": 1, "spans": []}
        assert texts_in(markdown([[table]]))[0] == [a, b, b, a]
        title = f"A long enough title, in plain letters, for {a}"
        assert (
            texts_in(markdown([[block(title, size=20), block("Body. " * 30 + "End.")]]))[0][0]
            == title
        )


def test_a_number_out_of_turn_is_kept():
    items = [block(f"{n}. Step", marker=f"{n}. ") for n in (3, 4, 9, 10)]
    html = PARSER.render(markdown([items]))
    assert re.findall(r'start="(\d+)"|<p>(9)\. ', html) == [("3", ""), ("", "9"), ("10", "")]
