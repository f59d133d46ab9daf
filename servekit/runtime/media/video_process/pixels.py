"""Turns a decoded frame into a thumbnail, or into RGB."""

import struct
from functools import lru_cache
from typing import Any

import numpy as np
from av import VideoFrame
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from .choosing import Cells, grid_for

_ROWS_A_CELL = 4  # that are sampled
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_FULL_RANGE = 2
# By the signs of a display matrix's a, b, c and d, the EXIF orientation that turns it upright.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_reformatter = VideoReformatter()


def thumbnail(frame: VideoFrame) -> Cells:
    """These codecs all give one plane for each channel."""
    columns, rows = grid_for(frame.width, frame.height)
    bits, planes = frame.format.components[0].bits, frame.planes
    cells = np.empty((len(planes), rows, columns), np.float32)
    for means, plane in zip(cells, planes, strict=True):
        samples = np.frombuffer(memoryview(plane), np.uint8 if bits <= 8 else np.uint16)
        samples = samples.reshape(-1, plane.line_size // samples.itemsize)[:, : plane.width]
        lines, starts, weights = _sampling(plane.width, plane.height, columns, rows, bits)
        bands = np.add.reduce(samples[lines], axis=0, dtype=np.uint16)
        np.multiply(np.add.reduceat(bands, starts, axis=1, dtype=np.uint32), weights, out=means)
    return cells


@lru_cache(maxsize=4)
def _sampling(
    width: int, height: int, columns: int, rows: int, bits: int
) -> tuple[NDArray[Any], ...]:
    """The lines to add up for each row of cells, each column's start, and its sum's weight."""
    count = min(_ROWS_A_CELL, max(1, height // rows // 2))
    lines = ((np.arange(count * rows) + 0.5) * height / (count * rows)).astype(int)
    starts = np.arange(columns) * width // columns
    weights = 2.0 ** (8 - bits) / (count * np.maximum(1, np.diff(starts, append=width)))
    return lines.reshape(rows, count).T.copy(), starts, weights.astype(np.float32)


def in_rgb(frame: VideoFrame, width: int) -> tuple[dict[str, Any], memoryview]:
    """The frame's pixels at this width, and the facts with which to show them."""
    is_deep = frame.color_trc in _HDR_TRANSFERS
    rgb = _reformatter.reformat(
        frame,
        width,
        format="rgb48le" if is_deep else "rgb24",
        interpolation="BICUBIC",
        src_color_range=frame.color_range,
        dst_color_range=_FULL_RANGE,
        threads=1,
    )
    matrix = frame.side_data.get("DISPLAYMATRIX")
    corner = np.array(struct.unpack_from("=2i4x2i", bytes(matrix)) if matrix else (1, 0, 0, 1))
    signs = np.rint(corner / max(1, np.abs(corner).max())).astype(int).tolist()
    facts = {
        "size": (rgb.width, rgb.height),
        "row_bytes": rgb.planes[0].line_size,
        "is_deep": is_deep,
        "code_points": (frame.color_primaries, frame.color_trc),
        "orientation": _ORIENTATIONS.get(tuple(signs), 1),
    }
    return facts, memoryview(rgb.planes[0])
