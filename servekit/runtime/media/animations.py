"""Reads the frames of an animated GIF, PNG, WebP or AVIF, and the pages of a TIFF or a HEIC."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import Blend, Disposal

from servekit.runtime import memory
from servekit.runtime.clock import Clock
from servekit.runtime.errors import CorruptImage, TooLarge, attempt
from servekit.runtime.media import images
from servekit.runtime.media.clips import Clip, Mode, Shot, Unread
from servekit.runtime.media.footprint import footprint_of
from servekit.runtime.media.video_process.choosing import Candidate, choose, grid_for
from servekit.runtime.record import Limits

_NEVER_ANIMATED = (b"\xff\xd8\xff", b"BM")  # an MPO's other pictures are previews and maps
_WEBP_IS_ANIMATED = 2
_TIFF_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101
_MAX_PAGES = 10_000  # counting them means following a chain through the file
_MOST_CANVASES = 50  # all the frames together may have this many times limits.megapixels
_BYTES_A_PIXEL = 40  # for the decoder's canvases, and two frames with their copies
_SHORTEST_MS, _USUAL_MS = 10, 100  # browsers show a frame with no longer delay for the latter


def with_several_frames(data: bytes, limits: Limits) -> ImageFile | None:
    """The file's header, unless it is a still image or no image at all."""
    is_webp = data[8:12] == b"WEBP"
    if data.startswith(_NEVER_ANIMATED) or (
        is_webp and not (data[12:16] == b"VP8X" and data[20:21] and data[20] & _WEBP_IS_ANIMATED)
    ):
        return None
    if not isinstance(header := attempt(images.open_image, data, limits.megapixels), ImageFile):
        return None
    try:
        with images.decoder_errors(limits.megapixels):
            if header.format == "TIFF":
                return header if len(page_sizes(header, limits)) > 1 else None
            return header if getattr(header, "is_animated", False) else None
    except (CorruptImage, TooLarge):  # a later frame is at fault, which reading it reports
        return header


def page_sizes(header: ImageFile, limits: Limits) -> dict[int, tuple[int, int]]:
    """Each page's size, by its place in the file. A TIFF's thumbnails and masks are left out."""
    first, sizes = {0: header.size}, dict[int, tuple[int, int]]()
    with images.decoder_errors(limits.megapixels):
        for place in range(_MAX_PAGES + 1):
            try:
                header.seek(place)
            except EOFError:
                return sizes or first
            is_tiff = header.format == "TIFF"
            if not (is_tiff and header.getexif().get(_TIFF_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK):
                sizes[place] = header.size
    raise TooLarge(f"The file has more than {_MAX_PAGES:,} pages. Split it.")


class Pages(Clip):
    """Every page is read, since two pages of text look alike in a thumbnail."""

    def __init__(self, data: bytes, limits: Limits) -> None:
        super().__init__(limits)
        self._data = data
        self._sizes = page_sizes(images.open_image(data, limits.megapixels), limits)
        self.size = max(self._sizes.values(), key=lambda size: size[0] * size[1])
        images.check_pixels(self.size, limits.megapixels)
        self.decoder_bytes = 0

    def shots(self, mode: Mode, interval: float) -> Iterator[Shot | None]:
        megapixels = self._limits.megapixels
        for number, place in enumerate(self._sizes):
            header = images.open_image(self._data, megapixels)
            try:
                with images.decoder_errors(megapixels):
                    header.seek(place)
                memory.require(footprint_of(header).peak)
                yield Shot(number, None, images.decode(header, megapixels).image)
            except CorruptImage:
                if not number:
                    raise
                self.unread.append(Unread("a page is damaged", from_frame=number))
                return


class Animation(Clip):
    def __init__(self, data: bytes, limits: Limits, clock: Clock) -> None:
        super().__init__(limits)
        self._data, self._clock = data, clock
        header = images.open_image(data, limits.megapixels)
        width, height = self.size = header.size
        self.decoder_bytes = _BYTES_A_PIXEL * width * height
        try:
            with images.decoder_errors(limits.megapixels):
                frames = getattr(header, "n_frames", 1)
        except CorruptImage:
            frames = 1
        self._check_length((frames - 1) * _SHORTEST_MS / 1000)
        self._check_work(frames * width * height)

    def shots(self, mode: Mode, interval: float) -> Iterator[Shot | None]:
        frames = self._frames()
        chosen: Iterator[Candidate | None] = frames
        if mode in ("auto", "key"):
            viewed = (each._replace(thumbnail=_thumbnail(each.pixels)) for each in frames)
            chosen = choose(viewed, interval)
        for each in chosen:
            yield each and Shot(each.number, each.seconds, images.as_shown(each.pixels))

    def _frames(self) -> Iterator[Candidate]:
        megapixels, seconds, pixels = self._limits.megapixels, 0.0, 0
        image = images.open_image(self._data, megapixels)
        stated = 1 if image.format == "GIF" else getattr(image, "n_frames", 1)
        facts = dict(image.info)
        compose = _PngCanvas(image.size).compose if image.format == "PNG" else Image.Image.copy
        for number in count():
            self._clock.check()
            try:
                with images.decoder_errors(megapixels):
                    if not _seek(image, number, stated):
                        return
                    images.check_pixels(image.size, megapixels)  # a GIF's frame may enlarge it
                    self._check_work(pixels := pixels + image.width * image.height)
                    self._check_length(seconds)
                    memory.require(_BYTES_A_PIXEL * image.width * image.height - self.decoder_bytes)
                    frame = compose(image)
            except CorruptImage:
                if not number:
                    raise
                self.unread.append(
                    Unread("the file is damaged or ends early", seconds, None, number)
                )
                return
            frame.info |= {key: facts[key] for key in ("icc_profile", "exif") if key in facts}
            yield Candidate(number, seconds, None, frame)
            is_fallback = not number and facts.get("default_image")  # for viewers with no APNG
            delay = image.info.get("duration") or 0
            seconds += 0 if is_fallback else (delay if delay > _SHORTEST_MS else _USUAL_MS) / 1000
            self.end = seconds

    def _check_work(self, pixels: float) -> None:
        if pixels > (most := _MOST_CANVASES * self._limits.megapixels) * 1e6:
            raise TooLarge(
                f"The animation's frames have more than {most:,g} megapixels together. Send it as "
                "a video, or raise the model's limits.megapixels."
            )


class _PngCanvas:
    """Pillow composes the other formats' frames rightly, but blends a PNG's opacity wrongly."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._canvas = Image.new("RGBA", size)

    def compose(self, image: Any) -> Image.Image:
        image.blend_op = Blend.OP_SOURCE
        box = image.info.get("bbox") or (0, 0, *image.size)
        part, frame = image.crop(box), self._canvas.copy()
        part = (images.as_shown(part) if part.mode == "I;16" else part).convert("RGBA")
        if image.info.get("blend") == Blend.OP_OVER:
            frame.alpha_composite(part, box[:2])
        else:
            frame.paste(part, box)
        if (disposal := image.info.get("disposal")) == Disposal.OP_NONE:
            self._canvas = frame
        elif disposal == Disposal.OP_BACKGROUND:
            self._canvas.paste(0, box)
        return frame


def _seek(image: ImageFile, number: int, stated: int) -> bool:
    try:
        image.seek(number)
    except EOFError:
        if number < stated:
            raise
        return False
    return True


def _thumbnail(frame: Image.Image) -> np.ndarray:
    """The colours are multiplied by the opacity, so hidden pixels count for nothing."""
    mode = "RGBA" if frame.has_transparency_data else "RGB"
    small = frame.convert(mode).resize(grid_for(*frame.size), Image.Resampling.BOX, reducing_gap=1)
    cells = np.asarray(small.convert("RGBA"), np.float32).transpose(2, 0, 1).copy()
    cells[:3] *= cells[3] / 255
    return cells
