"""Processes an image one tile at a time, because conversions copy their input several times."""

import mmap
from collections.abc import Iterator
from typing import Any

from PIL import Image, _imaging

Box = tuple[int, int, int, int]
Tiles = Iterator[tuple[Box, Image.Image]]

_TILE_PIXELS = 2**20
_BYTES_A_PIXEL = {"1": 1, "L": 1, "P": 1, "I;16": 2}  # Pillow stores all other modes in four


def tiles_of(image: Image.Image) -> Tiles:
    return ((box, image.crop(box)) for box in tile_boxes(*image.size))


def tile_boxes(width: int, height: int) -> Iterator[Box]:
    """Yield tiles in memory order: runs of whole rows, or pieces of one very long row."""
    rows = max(1, _TILE_PIXELS // width)
    for top in range(0, height, rows):
        for left in range(0, width, _TILE_PIXELS):
            yield left, top, min(width, left + _TILE_PIXELS), min(height, top + rows)


class Canvas:
    """Memory for a large image's pixels, which is given back tile by tile.

    Pillow frees an image only as a whole, so a conversion or a turn would hold two full copies.
    """

    def __init__(self, image: Image.Image) -> None:
        """Replace the pixel memory of `image`, which must not be decoded yet."""
        self._image = image
        self._pixel_bytes = _BYTES_A_PIXEL.get(image.mode, 4)
        # Pillow maps the rows of mode 1 as far apart as those of RGB.
        self._room = 4 if image.mode == "1" else self._pixel_bytes
        self.row_bytes = image.width * self._room
        self.memory = mmap.mmap(-1, self.row_bytes * image.height, mmap.MAP_PRIVATE)
        image.im = self._view(image.size, 0)

    def drain(self) -> Tiles:
        """Close the image now, and free each of its tiles as it is taken."""
        pattern = self._image.crop((0, 0, 1, 1))  # has the palette and the transparent colour
        self._image.close()  # frees Pillow's table of rows, which in a thin image is the most
        return ((box, self._take(box, pattern)) for box in tile_boxes(*self._image.size))

    def _take(self, box: Box, pattern: Image.Image) -> Image.Image:
        left, top, right, bottom = box
        tile = pattern.crop((0, 0, right - left, bottom - top))
        start = top * self.row_bytes + left * self._pixel_bytes
        tile.im.paste(self._view(tile.size, start), (0, 0, *tile.size))
        end = (bottom - 1) * self.row_bytes + right * self._pixel_bytes
        self.memory.madvise(mmap.MADV_DONTNEED, 0, end - end % mmap.PAGESIZE)
        return tile

    def _view(self, size: tuple[int, int], start: int) -> Any:
        """Map the memory as Image.frombuffer does, but in every mode: frombuffer copies RGB."""
        layout = self._image.mode, size[0] * self._room, 1
        return _imaging.map_buffer(self.memory, size, "raw", start, layout)
