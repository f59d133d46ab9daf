"""Reads a JPEG's scans: to skip those that are not needed, and to tell whether any is cut short."""

import io
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from servekit.runtime.media.tiles import tiles_of

END_MARKER = b"\xff\xd9"

_START_OF_SCAN, _END_OF_IMAGE, _PROGRESSIVE_FRAME = 0xDA, 0xD9, 0xC2
_FRAMES = (0xC0, 0xC1, _PROGRESSIVE_FRAME)
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the others occur inside a scan
_MAX_SEGMENTS = 20_000
# Two different continuations of a scan. One that is cut at a restart marker goes on only after
# another, and libjpeg waits at a marker that is one or two ahead, so their markers differ too.
_FILLERS = [
    b"".join(bytes([byte] * 64 + [0xFF, 0xD0 + (first + n) % 8]) for n in range(8))
    for byte, first in ((0xD3, 0), (0xA5, 4))
]


class _Segment(NamedTuple):
    kind: int
    fields: bytes
    start: int
    end: int  # where the next marker starts, so a scan includes its data


def for_one_eighth(data: bytes) -> bytes:
    """Drop the scans of a progressive JPEG that change nothing at an eighth of its size.

    At that scale a block's brightness is its DC coefficient alone. The scans of its other
    coefficients hold most of the file, and the decoder would still read them all. A file that does
    not parse to its end is returned whole, for the decoder to judge.
    """
    kept, position = list[bytes](), 0
    luma, has_detail = b"", False
    for kind, fields, start, end in _segments(data):
        if kind == _END_OF_IMAGE:
            return b"".join([*kept, data[position:start], END_MARKER])
        if kind == _PROGRESSIVE_FRAME:
            luma = _full_size_component(fields)
        elif kind == _START_OF_SCAN and luma and fields[:2] == b"\1" + luma and any(fields[3:4]):
            if has_detail:  # with no detail at all, libjpeg would smooth the DC coefficients
                kept.append(data[position:start])
                position = end
            has_detail |= fields[3] == 1
    return data


def with_end_marker(data: bytes) -> bytes | None:
    """Return the JPEG with an end marker after its last scan, or None if it lacks pixels."""
    if (end := _end_of_last_scan(data)) is None or is_cut_short(data):
        return None
    return data[:end].rstrip(b"\xff") + END_MARKER


def is_cut_short(data: bytes) -> bool:
    """Whether the last scan lacks data.

    Given an early end marker, libjpeg makes up the rest and Pillow hides its warning. So the scan
    counts as whole only if the bytes that follow it make no difference to the pixels.
    """
    if (end := _end_of_last_scan(data)) is None:
        return False
    scans = data[:end].rstrip(b"\xff")
    return len({_checksum(scans + filler + END_MARKER) for filler in _FILLERS}) > 1


def _segments(data: bytes) -> Iterator[_Segment]:
    found = _MARKER.search(data, 2)
    for _ in range(_MAX_SEGMENTS):
        if not found:
            return
        start, header = found.start(), found.end() + 2
        fields_end = max(header, found.end() + int.from_bytes(data[found.end() : header]))
        found = _MARKER.search(data, fields_end)
        end = found.start() if found else len(data)
        yield _Segment(data[start + 1], data[header:fields_end], start, end)


def _full_size_component(frame: bytes) -> bytes:
    """The first component's id, unless it is subsampled and so is decoded at a larger scale."""
    samplings = [divmod(each, 16) for each in frame[7::3]]
    is_largest = all(samplings[0][0] >= x and samplings[0][1] >= y for x, y in samplings)
    return frame[6:7] if is_largest else b""


def _end_of_last_scan(data: bytes) -> int | None:
    """Find the end of the scan after which no coefficient lacks any bits."""
    missing, is_progressive = set[tuple[int, int]](), False
    for kind, fields, _, end in _segments(data):
        if kind == _END_OF_IMAGE:
            break
        if kind in _FRAMES:
            missing = {(component, n) for component in fields[6::3] for n in range(64)}
            is_progressive = kind == _PROGRESSIVE_FRAME
        elif kind == _START_OF_SCAN and len(fields) >= 6:
            first, last, bits = fields[-3:] if is_progressive else (0, 63, 0)
            if bits % 16 == 0:  # the count of low bits that are left to later scans
                missing -= {(each, n) for each in fields[1:-3:2] for n in range(first, last + 1)}
            if not missing:
                return end
    return None


def _checksum(data: bytes) -> tuple[int, ...]:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        if not image.info.get("progressive"):  # whose last scan may hold only fine detail
            image.draft(None, (1, 1))
        return tuple(zlib.crc32(tile.tobytes()) for _, tile in tiles_of(image))
