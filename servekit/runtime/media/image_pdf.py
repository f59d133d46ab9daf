"""Puts images into a new PDF, one to a page, with no loss."""

import io
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pikepdf
from pikepdf import Dictionary, Matrix, Name
from PIL import Image

from servekit.runtime.media import images

_USUAL_DPI = 150
_PLAUSIBLE_DPI = (90, 2400)  # cameras and editors write 72 when they don't know
_LONGEST_SIDE = 14400  # in points
_SPACES = {"1": "Gray", "L": "Gray", "RGB": "RGB", "CMYK": "CMYK"}
# By EXIF orientation, what makes the unit square upright.
_UPRIGHT = {
    2: (-1, 0, 0, 1, 1, 0),
    3: (-1, 0, 0, -1, 1, 1),
    4: (1, 0, 0, -1, 0, 1),
    5: (0, -1, -1, 0, 1, 1),
    6: (0, -1, 1, 0, 0, 1),
    7: (0, 1, 1, 0, 0, 0),
    8: (0, 1, -1, 0, 1, 0),
}


def from_jpeg(data: bytes, header: Image.Image) -> bytes:
    """The JPEG's own bytes become the page."""
    pdf = pikepdf.new()
    picture = _picture(pdf, data, header, Name.DCTDecode)
    if header.mode == "CMYK" and "adobe" in header.info:
        picture.Decode = [1, 0] * 4
    if profile := header.info.get("icc_profile"):
        picture.ColorSpace = [Name.ICCBased, pdf.make_stream(profile, N=len(header.mode))]
    orientation = images.orientation_of(header)
    size = header.size[::-1] if orientation in images.SIDEWAYS else header.size
    _add_page(pdf, picture, size, header.info, Matrix(*_UPRIGHT.get(orientation, ())))
    return _saved(pdf)


def from_pages(pages: Iterable[tuple[Image.Image, dict[Any, Any]]]) -> bytes:
    """Each page is upright RGB, and comes with the `info` of its file."""
    pdf = pikepdf.new()
    for page, info in pages:
        pixels = np.asarray(page)
        if (pixels[..., 1:] == pixels[..., :1]).all():
            page = page.getchannel(0)
            if not any(page.histogram()[1:-1]):
                page = page.convert("1")
        picture = _picture(pdf, zlib.compress(page.tobytes()), page, Name.FlateDecode)
        _add_page(pdf, picture, page.size, info, Matrix())
    return _saved(pdf)


def _picture(pdf: pikepdf.Pdf, data: bytes, image: Image.Image, coding: Name) -> pikepdf.Stream:
    return pdf.make_stream(
        data,
        Type=Name.XObject,
        Subtype=Name.Image,
        Width=image.width,
        Height=image.height,
        ColorSpace=Name(f"/Device{_SPACES[image.mode]}"),
        BitsPerComponent=1 if image.mode == "1" else 8,
        Filter=coding,
    )


def _add_page(
    pdf: pikepdf.Pdf,
    picture: pikepdf.Stream,
    size: tuple[int, int],
    info: dict[Any, Any],
    upright: Matrix,
) -> None:
    dpi = float(info.get("dpi", (0,))[0])
    dpi = dpi if _PLAUSIBLE_DPI[0] <= dpi <= _PLAUSIBLE_DPI[1] else _USUAL_DPI
    scale = min(72 / dpi, _LONGEST_SIDE / max(size))
    width, height = (max(3, side * scale) for side in size)
    page = pdf.add_blank_page(page_size=(width, height))
    page.obj.Resources = Dictionary(XObject=Dictionary(Scan=picture))
    placing = upright @ Matrix().scaled(width, height)
    page.obj.Contents = pdf.make_stream(b"q %b cm /Scan Do Q" % placing.encode())


def _saved(pdf: pikepdf.Pdf) -> bytes:
    pdf.save(file := io.BytesIO(), stream_decode_level=pikepdf.StreamDecodeLevel.none)
    return file.getvalue()
