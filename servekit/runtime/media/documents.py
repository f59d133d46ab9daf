"""Reads an upload as pages: a PDF, a multi-page TIFF, or any single image."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated

from PIL import Image
from PIL.ImageFile import ImageFile
from pydantic import BeforeValidator

from servekit.runtime.clock import Clock, slow_step
from servekit.runtime.errors import BadRequest, TooLarge
from servekit.runtime.media import images, pdf
from servekit.runtime.media.animations import page_sizes
from servekit.runtime.media.footprint import Footprint, footprint_of
from servekit.runtime.media.pictures import Picture
from servekit.runtime.media.text_layer import TextLayer
from servekit.runtime.media.video import is_video
from servekit.runtime.record import Limits
from servekit.runtime.types import Json

_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:(-)\s*(\d{1,9})?\s*)?", re.ASCII)

PageRange = tuple[int, int | None]  # from 1, inclusive; None is the last page


def _parse_ranges(value: object) -> list[PageRange]:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip("[] ")
    ranges = []
    for piece in text.split(","):
        match = _RANGE.fullmatch(piece)
        if match:
            first = int(match[1])
            last = int(match[3]) if match[3] else None if match[2] else first
        if not match or first < 1 or (last is not None and last < first):
            raise ValueError("use page numbers from 1, such as 2, or 1-3,7, or 5-")
        ranges.append((first, last))
    return ranges


PageRanges = Annotated[list[PageRange], BeforeValidator(_parse_ranges)]


def is_pdf(data: bytes) -> bool:
    return pdf.is_pdf(data) and not (images.has_image_signature(data) or is_video(data))


def _fax_stretch(image: Image.Image) -> float:
    """Return the vertical stretch that viewers give a fax, whose pixels are often 1:2."""
    across, down = map(float, image.info.get("dpi", (0, 0))) if image.format == "TIFF" else (0, 0)
    return across / down if down and 1.5 < across / down < 2.5 else 1.0


class Document:
    """A file's pages. No page stays in memory once it has been read."""

    def __init__(
        self, source: bytes | Path, limits: Limits, clock: Clock, picture: Picture | None = None
    ) -> None:
        """Only a PDF is given as a path, and it is then never read whole. `picture` is the file's
        first page, if others decode it too."""
        self._picture = picture
        self._limits, self._clock = limits, clock
        self._data = b"" if isinstance(source, Path) else source
        self._pdf = pdf.Pdf(source, clock) if isinstance(source, Path) or is_pdf(source) else None
        self._frames: Sequence[int]
        self._footprints: dict[int, Footprint] = {}
        self._sizes: dict[int, tuple[int, int]] = {}
        if self._pdf:
            self._frames = range(self._pdf.count_pages())
        else:
            self._sizes = self._read_frame_sizes()
            self._frames = list(self._sizes)

    def close(self) -> None:
        """End the process that has a PDF open. Reading on starts another."""
        if self._pdf:
            self._pdf.close()

    def select(self, ranges: list[PageRange] | None) -> list[int]:
        """Return the chosen page indexes in order. Limits are checked before any decoding."""
        count = len(self._frames)
        chosen: set[int] = set()
        for first, last in ranges or [(1, None)]:
            if max(first, last or 0) > count:
                raise BadRequest(
                    f"Option pages asks for page {max(first, last or 0)}, and the file has {count}."
                )
            chosen.update(range(first - 1, last or count)[: self._limits.pages + 1])
            if len(chosen) > self._limits.pages:
                raise TooLarge(
                    f"The file has {count} pages, and the limit is {self._limits.pages} a request. "
                    f"Choose some with the option pages, such as 1-{self._limits.pages}, or raise "
                    "the model's limits.pages."
                )
        for index in () if self._pdf else chosen:
            images.check_pixels(self._sizes[self._frames[index]], self._limits.megapixels)
        return sorted(chosen)

    def pixels(self, index: int) -> float:
        """Estimate a page's number of pixels."""
        width, height = self._sizes.get(self._frames[index], (2550, 3300))
        return width * height

    def footprint(self, index: int) -> Footprint:
        """A bound on the memory that `page` takes."""
        if index not in self._footprints:
            if self._pdf:
                width, height = size = self._pdf.size(index, self._limits.megapixels)
                # The renderer's bitmap, the bytes from its pipe, and the image.
                self._footprints[index] = Footprint(12 * width * height, size)
            else:
                peak, (width, height) = footprint_of(header := self._open_frame(index))
                stretch = _fax_stretch(header)
                self._footprints[index] = Footprint(peak * stretch, (width, int(height * stretch)))
        return self._footprints[index]

    @slow_step("decode")
    def page(self, index: int, without_text: bool = False) -> Image.Image:
        """Decode a page as upright RGB. `without_text` leaves out a PDF's own text."""
        megapixels = self._limits.megapixels
        if self._pdf:
            return self._pdf.render(index, megapixels, without_text)
        image = self._open_frame(index)
        is_plain = (
            image.mode == "RGB" and image.format != "TIFF" and not image.has_transparency_data
        )
        if self._picture and is_plain:  # any other kind may get more contrast as a page
            return self._picture.decoded().image.copy()
        stretch = _fax_stretch(image)
        images.check_pixels((image.width, round(image.height * stretch)), megapixels)
        page = images.decode(image, megapixels, keep_contrast=True).image
        return page.resize((page.width, round(page.height * stretch))) if stretch > 1 else page

    @slow_step("decode")
    def text_layer(self, index: int) -> TextLayer | None:
        """Return a PDF page's own text, or None for an image."""
        return self._pdf.text_layer(index, self._limits.megapixels) if self._pdf else None

    @cached_property
    def is_signed(self) -> bool:
        return bool(self._pdf and self._pdf.is_signed())

    def searchable_pdf(self, pages: Mapping[int, Json]) -> bytes:
        """Return a PDF with invisible text. `pages` has, by index, pages as in an OCR reply with
        words. A PDF keeps all its pages, and of a TIFF only these are taken."""
        if self._pdf:
            return self._pdf.with_text(list(pages.items()))
        with closing(pdf.Pdf(self._as_pictures(pages), self._clock)) as new:
            return new.with_text(list(enumerate(pages.values())))

    def _as_pictures(self, indexes: Iterable[int]) -> bytes:
        from servekit.runtime.media import image_pdf  # only this needs pikepdf in the worker

        if (header := self._open_frame(0)).format in ("JPEG", "MPO"):
            return image_pdf.from_jpeg(self._data, header)
        return image_pdf.from_pages((self.page(n), self._open_frame(n).info) for n in indexes)

    def _open_frame(self, index: int) -> ImageFile:
        image = images.open_image(self._data, self._limits.megapixels)
        if self._frames[index]:
            with images.decoder_errors(self._limits.megapixels):
                image.seek(self._frames[index])
        return image

    def _read_frame_sizes(self) -> dict[int, tuple[int, int]]:
        image = images.open_image(
            self._data, self._limits.megapixels, f"PDF, {images.FORMAT_NAMES}"
        )
        # Other formats' frames are an animation's.
        return page_sizes(image, self._limits) if image.format == "TIFF" else {0: image.size}


class FramePages(Document):
    """The frames of a clip that were read, as pages."""

    def __init__(self, pictures: Callable[[], Iterator[Image.Image]], clock: Clock) -> None:
        self._pictures, self._clock, self._pdf = pictures, clock, None
        self._unread: Iterator[Image.Image] = iter(())
        self._next = math.inf

    def page(self, index: int, without_text: bool = False) -> Image.Image:
        """Each step back decodes the clip from its start."""
        if index < self._next:
            self._unread, self._next = self._pictures(), 0
        skipped, self._next = int(index - self._next), index + 1
        return next(islice(self._unread, skipped, None))

    def _as_pictures(self, indexes: Iterable[int]) -> bytes:
        from servekit.runtime.media import image_pdf

        return image_pdf.from_pages((self.page(index), {}) for index in indexes)
