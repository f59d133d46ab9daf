"""Writes a reply's pages as hOCR 1.2 or ALTO 4.2. Both have upright boxes only."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

Json = dict[str, Any]

_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'


def hocr(pages: Mapping[int, Json]) -> str:
    root = Element("html", xmlns="http://www.w3.org/1999/xhtml")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "title").text = "OCR"
    SubElement(head, "meta", {"http-equiv": "Content-Type"}, content="text/html; charset=utf-8")
    SubElement(head, "meta", name="ocr-system", content="servekit")
    kinds = "ocr_page ocr_carea ocr_par ocr_line ocrx_word ocrp_wconf"
    SubElement(head, "meta", name="ocr-capabilities", content=kinds)

    def add(parent: Element, tag: str, kind: str, box: Any, more: str = "") -> Element:
        title = "bbox {} {} {} {}".format(*_bounds(box)) + more
        element = SubElement(parent, tag, {"class": kind}, title=title)
        element.text = element.tail = "\n"  # HTML has no empty-element tag for these
        return element

    for index, page in pages.items():
        corners = [(0, 0), (page["width"], page["height"])]
        sheet = add(body, "div", "ocr_page", corners, f"; ppageno {index}")
        for block in _blocks(page):
            box = [line["box"] for line in block]
            paragraph = add(add(sheet, "div", "ocr_carea", box), "p", "ocr_par", box)
            for line in block:
                turn = _rotation(line)
                angle = f"; textangle {turn}" if 45 < turn < 315 else ""
                row = add(paragraph, "span", "ocr_line", line["box"], angle)
                for word, text, has_space in _words(line):
                    score = f"; x_wconf {100 * word['score']:.0f}"
                    span = add(row, "span", "ocrx_word", word["box"], score)
                    span.text, span.tail = text, " " * has_space
    for number, element in enumerate(body.iterfind(".//*"), 1):
        element.set("id", f"{element.attrib['class'].partition('_')[2]}_{number}")
    body.text = "\n"
    return f"{_DECLARATION}<!DOCTYPE html>\n{tostring(root, 'unicode')}\n"


def alto(pages: Mapping[int, Json]) -> str:
    root = Element("alto", xmlns="http://www.loc.gov/standards/alto/ns-v4#", SCHEMAVERSION="4.2")
    SubElement(SubElement(root, "Description"), "MeasurementUnit").text = "pixel"
    layout = SubElement(root, "Layout")

    def add(parent: Element, tag: str, box: Any, **more: object) -> Element:
        left, top, right, bottom = _bounds(box)
        place = {"HPOS": left, "VPOS": top, "WIDTH": right - left, "HEIGHT": bottom - top}
        element = SubElement(parent, tag, {k: str(v) for k, v in (place | more).items()})
        element.tail = "\n"
        return element

    for index, page in pages.items():
        size = {"WIDTH": str(page["width"]), "HEIGHT": str(page["height"])}
        name = f"page_{index + 1}"
        sheet = SubElement(layout, "Page", size, ID=name, PHYSICAL_IMG_NR=str(index + 1))
        space = add(sheet, "PrintSpace", [(0, 0), (page["width"], page["height"])])
        for number, block in enumerate(_blocks(page), 1):
            box, turn = [line["box"] for line in block], _rotation(block[0])
            paragraph = add(space, "TextBlock", box, ID=f"{name}_block_{number}", ROTATION=turn)
            for line in block:
                row = add(paragraph, "TextLine", line["box"])
                for word, text, has_space in _words(line):
                    add(row, "String", word["box"], CONTENT=text, WC=word["score"])
                    if has_space:
                        SubElement(row, "SP")
    return f"{_DECLARATION}{tostring(root, 'unicode')}\n"


def _blocks(page: Json) -> list[list[Json]]:
    """Group each line with the one before it, if it lies just below that one."""
    blocks: list[list[Json]] = []
    for line in (each for each in page["lines"] if each["words"]):
        if blocks and _is_below(_bounds(line["box"]), _bounds(blocks[-1][-1]["box"])):
            blocks[-1].append(line)
        else:
            blocks.append([line])
    return blocks


def _is_below(box: Sequence[int], above: Sequence[int]) -> bool:
    overlaps = box[0] < above[2] and above[0] < box[2]
    return overlaps and abs(box[1] - above[3]) < 0.6 * (above[3] - above[1])


def _words(line: Json) -> Iterator[tuple[Json, str, bool]]:
    """Each word, its text for XML, and whether a space follows it in the line."""
    rest = line["text"]
    for word in line["words"]:
        rest = rest.partition(word["text"])[2]
        yield word, _NOT_IN_XML.sub("\ufffd", word["text"]), rest.startswith(" ")


def _bounds(corners: Any) -> list[int]:
    points = np.reshape(corners, (-1, 2))
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def _rotation(line: Json) -> int:
    """In degrees anticlockwise."""
    (x, y), (right_x, right_y) = line["box"][:2]
    return round(math.degrees(math.atan2(y - right_y, right_x - x))) % 360
