"""Finds the CICP code points with which a HEIC, AVIF or PNG file names its colour space."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL import Image

_KEY = "nclx_profile"  # where pillow-heif puts them in `info`
_MAX_HEADER_BYTES = 2**20


class CodePoints(NamedTuple):
    primaries: int
    transfer: int


def code_points_of(image: Image.Image) -> CodePoints | None:
    stated = image.info.get(_KEY)
    return stated and CodePoints(stated["color_primaries"], stated["transfer_characteristics"])


def read_code_points(image: Image.Image, data: bytes) -> None:
    """Add them to the `info` of an AVIF or PNG image, as Pillow does not read them."""
    reader = {"AVIF": _in_avif, "PNG": _in_png}.get(image.format or "")
    with suppress(struct.error, LookupError, ValueError):  # the decoder judges a damaged file
        if reader and (found := reader(data[:_MAX_HEADER_BYTES])):
            image.info[_KEY] = {"color_primaries": found[0], "transfer_characteristics": found[1]}


def _in_png(data: bytes) -> tuple[int, ...] | None:
    position, kind = 8, b""
    while kind != b"IDAT":
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"cICP":
            return struct.unpack_from("BB", data, position + 8)
        position += length + 12
    return None


def _in_avif(data: bytes) -> tuple[int, ...] | None:
    """Read the primary item's own colour box, since a gain map brings another that states HDR."""
    meta = dict(_boxes(dict(_boxes(data))[b"meta"][4:]))
    primary, groups = int.from_bytes(meta[b"pitm"][4:]), dict(_boxes(meta[b"iprp"]))
    properties, links = list(_boxes(groups[b"ipco"])), io.BytesIO(groups[b"ipma"])
    version, flags, count = struct.unpack(">B2xBI", links.read(8))
    id_bytes, index_bytes = 4 if version else 2, 2 if flags & 1 else 1
    for _ in range(count):
        item = int.from_bytes(links.read(id_bytes))
        for _ in range(links.read(1)[0]):
            # An index counts from 1, and its top bit marks the property as essential.
            index = int.from_bytes(links.read(index_bytes)) % 2 ** (8 * index_bytes - 1)
            kind, body = properties[index - 1]
            if index and item == primary and kind == b"colr" and body.startswith(b"nclx"):
                return struct.unpack_from(">HH", body, 4)
    return None


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 0
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if length < 8:  # the media data, which runs to the end or has a 64-bit length
            return
        yield kind, data[position + 8 : position + length]
        position += length
