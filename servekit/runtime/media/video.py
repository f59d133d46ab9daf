"""Reads an MP4, MOV, WebM or MKV file, through a separate process (video_process/)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from servekit.runtime import memory
from servekit.runtime.clock import Clock
from servekit.runtime.errors import CorruptImage, UnsupportedImage
from servekit.runtime.media import colour_spaces, images
from servekit.runtime.media.child_process import ChildProcess
from servekit.runtime.media.clips import Clip, Mode, Shot, Unread
from servekit.runtime.media.code_points import CodePoints
from servekit.runtime.record import Limits
from servekit.runtime.types import Json

_MATROSKA = b"\x1a\x45\xdf\xa3"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_HEIF_SEQUENCES = (b"msf1", b"hevc")

PROCESS_BYTES = 48 * memory.MIB
_BYTES_A_PIXEL = 40  # for a usual count of reference frames, and one frame's copies in RGB


def is_video(start: bytes) -> bool:
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_SEQUENCES:
        return True
    return start.startswith(_MATROSKA) or (
        start[4:8] in _FIRST_BOXES and not images.has_image_signature(start)
    )


class Video(Clip, ChildProcess):
    package = "video_process"
    too_slow = "A frame of the video took over {} s to decode. Encode it again."

    def __init__(self, source: bytes | Path, limits: Limits, clock: Clock) -> None:
        Clip.__init__(self, limits)
        ChildProcess.__init__(self, source, clock)
        self.usual_bytes = PROCESS_BYTES
        try:
            self._read_header()
        except BaseException:
            self.close()
            raise

    close = ChildProcess.close

    def shots(self, mode: Mode, interval: float) -> Iterator[Shot | None]:
        self._ask("start", mode, interval)
        while "end" not in (facts := (reply := self._ask("next"))[0]):
            self._check_length(facts.get("seconds", 0))  # a header may lie
            yield Shot(facts["frame"], facts["seconds"], _as_shown(*reply)) if facts else None
        self.end = facts["end"]
        if facts["damaged"]:
            self.unread.append(Unread("some are damaged", *facts["damaged"]))
        if facts["is_cut_short"]:
            self.unread.append(Unread("the file ends early", self.end))

    def _read_header(self) -> None:
        header = self._ask("open", self._limits.megapixels * 1e6)[0]
        if "codec" in header:
            found = f"is in {header['codec']}" if header["codec"] else "has no picture"
            raise UnsupportedImage(f"The video {found}. Send H.264, HEVC, VP8, VP9 or AV1.")
        width, height = self.size = tuple(header["size"])
        images.check_pixels(self.size, self._limits.megapixels)
        self._check_length(header["seconds"])
        self.decoder_bytes = self.usual_bytes = PROCESS_BYTES + _BYTES_A_PIXEL * width * height
        if header["other_tracks"]:
            self.unread.append(Unread("the file has more than one video track", 0))

    def _error_for(self, status: int, reason: str) -> Exception:
        return CorruptImage(
            f"The video can't be decoded ({reason}). Send the whole file, or encode it again."
        )


def _as_shown(facts: Json, pixels: Any) -> Image.Image:
    (width, height), points = facts["size"], CodePoints(*facts["code_points"])
    if facts["is_deep"] or colour_spaces.differs_from_srgb(points):
        rows = np.frombuffer(pixels, "<u2" if facts["is_deep"] else np.uint8)
        samples = rows.reshape(-1, facts["row_bytes"] // rows.itemsize)[:height, : 3 * width]
        image = colour_spaces.in_tiles(points, samples.reshape(height, width, 3))
    else:
        image = Image.frombytes("RGB", (width, height), pixels, "raw", "RGB", facts["row_bytes"])
    turn = images.TO_UPRIGHT.get(facts["orientation"])
    return image if turn is None else image.transpose(turn)
