"""Drops the scans of a progressive JPEG that change nothing at an eighth of its size.

At that scale a block's brightness is its DC coefficient alone. The scans of its other coefficients
hold most of the file, and the decoder would still read them all.
"""

import re

_START_OF_SCAN, _END_OF_IMAGE, _PROGRESSIVE_FRAME = 0xDA, 0xD9, 0xC2
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the others occur inside a scan


def for_one_eighth(data: bytes) -> bytes:
    """A file that does not parse to its end is returned whole, for the decoder to judge."""
    kept, start, position = list[bytes](), 0, 2
    luma, has_detail = b"", False
    while found := _MARKER.search(data, position):
        kind, header = data[found.start() + 1], found.end() + 2
        if kind == _END_OF_IMAGE:
            return b"".join([*kept, data[start : found.end()]])
        position = max(header, found.end() + int.from_bytes(data[found.end() : header]))
        fields = data[header:position]
        if kind == _PROGRESSIVE_FRAME:
            luma = _full_size_component(fields)
        elif kind == _START_OF_SCAN and luma and fields[:2] == b"\1" + luma and any(fields[3:4]):
            # With no detail at all, libjpeg would smooth the DC coefficients.
            if has_detail and (end := _MARKER.search(data, position)):
                kept.append(data[start : found.start()])
                start = position = end.start()
            has_detail |= fields[3] == 1
    return data


def _full_size_component(frame: bytes) -> bytes:
    """The first component's id, unless it is subsampled and so is decoded at a larger scale."""
    samplings = [divmod(each, 16) for each in frame[7::3]]
    is_largest = all(samplings[0][0] >= x and samplings[0][1] >= y for x, y in samplings)
    return frame[6:7] if is_largest else b""
