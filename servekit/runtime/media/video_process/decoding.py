"""Reads a video's header and its frames. Each public method answers one request."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
from av import VideoFrame
from av.container import InputContainer
from av.stream import Disposition

from .choosing import Candidate, choose
from .pixels import in_rgb, thumbnail

_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_TURN_SECONDS = 0.05  # after which `next` replies, even with no frame
_SLACK_SECONDS = 0.1  # by which a whole file may fall short of its header's duration

Facts = dict[str, Any]


class Decoder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._end = 0.0  # of the frames so far, in seconds from the first
        self._damaged: list[float] = []  # the times of the packets that could not be decoded
        self._is_cut_short = False

    def open(self, most_pixels: float) -> tuple[Facts, bytes]:
        self._most_pixels = most_pixels
        # A decoder counts a frame's pixels with its margins.
        self._limit = {"max_pixels": str(min(int(2 * most_pixels) + 2**16, 2**31 - 1))}
        self._container = self._open_container()
        videos = self._container.streams.video
        if not (tracks := [e for e in videos if not e.disposition & Disposition.attached_pic]):
            return {"codec": None}, b""
        self._stream = stream = max(
            tracks, key=lambda e: (e.frames != 1, bool(e.disposition & Disposition.default))
        )
        if (codec := stream.codec_context) is None or codec.name not in _DECODERS:
            return {"codec": codec.name if codec else "an unknown codec"}, b""
        self._aspect, self._tick = (
            float(stream.sample_aspect_ratio or 1),
            float(stream.time_base or 0),
        )
        self._stated = (stream.duration or 0) * self._tick
        whole = (self._container.duration or 0) / av.time_base
        return {
            "size": (max(codec.width, self._shown_width(codec.width)), codec.height),
            "seconds": self._stated or whole or self._measure(),
            "other_tracks": sum(each is not stream and each.frames != 1 for each in tracks),
        }, b""

    def start(self, mode: str, interval: float) -> tuple[None, bytes]:
        codec = self._stream.codec_context
        codec.thread_count, codec.options = 1, dict(self._limit)
        frames = self._frames(only_keys=mode == "key")
        self._chosen: Iterator[Candidate | None] = frames
        if mode == "auto":
            viewed = (each._replace(thumbnail=thumbnail(each.pixels)) for each in frames)
            self._chosen = choose(viewed, interval)
        return None, b""

    def next(self) -> tuple[Facts, Any]:
        """The next chosen frame, or nothing yet, or how the video ended."""
        deadline = time.monotonic() + _TURN_SECONDS
        for chosen in self._chosen:
            if chosen:
                facts, pixels = in_rgb(chosen.pixels, self._shown_width(chosen.pixels.width))
                return facts | {"frame": chosen.number, "seconds": chosen.seconds}, pixels
            if time.monotonic() > deadline:
                return {}, b""
        damaged = self._damaged and (min(self._damaged), max(self._damaged))
        return {"end": self._end, "damaged": damaged, "is_cut_short": self._is_cut_short}, b""

    def _open_container(self) -> InputContainer:
        """Only one of two demuxers is tried, and it may open no other file or URL."""
        file = self._path.open("rb")
        kind = "matroska" if file.peek(4).startswith(_MATROSKA) else "mov"
        allowed = {"codec_whitelist": ",".join(_DECODERS), "protocol_whitelist": "none"}
        return av.open(file, "r", kind, self._limit | allowed, metadata_errors="replace")

    def _shown_width(self, width: int) -> int:
        return max(1, round(width * self._aspect))

    def _measure(self) -> float:
        """A browser's recording states no duration."""
        with self._open_container() as again:
            packets = self._packets(again)
            times = [
                e.pts for e in packets if e.stream_index == self._stream.index and e.pts is not None
            ]
        return (max(times) - min(times)) * self._tick if times else 0

    def _packets(self, container: InputContainer) -> Iterator[Any]:
        try:
            yield from (each for each in container.demux() if each.size)
        except (av.FFmpegError, IndexError):  # PyAV's, for a track that the header left out
            self._is_cut_short = True

    def _frames(self, only_keys: bool) -> Iterator[Candidate]:
        origin, seconds = None, 0.0
        for number, frame in self._decode(only_keys):
            if max(frame.width, self._shown_width(frame.width)) * frame.height > self._most_pixels:
                raise ValueError("a frame is larger than its header says, and past the limit")
            if frame.pts is not None:
                origin = frame.pts if origin is None else origin
                seconds = max(seconds, (frame.pts - origin) * self._tick)
            self._end = max(self._end, seconds + (frame.duration or 0) * self._tick)
            yield Candidate(number, seconds, None, frame)

    def _decode(self, only_keys: bool) -> Iterator[tuple[int, VideoFrame]]:
        stream, start = self._stream, (self._stream.start_time or 0) * self._tick
        count = 0  # of the frames so far
        keys: dict[int | None, int] = {}  # each key frame's number, by its time
        latest = own_latest = 0.0  # where the packets so far end, in any track and in this one

        def decoded(packet: Any) -> Iterator[tuple[int, VideoFrame]]:
            nonlocal count
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._damaged.append(
                    max(0, packet.pts * self._tick - start) if packet and packet.pts else self._end
                )
                return
            for frame in frames:
                yield keys.pop(frame.pts, count), frame
                count += not only_keys

        for packet in self._packets(self._container):
            ends = ((packet.pts or 0) + (packet.duration or 0)) * float(packet.time_base or 0)
            latest = max(latest, ends)
            if packet.stream_index != stream.index:
                continue
            own_latest = max(own_latest, ends - start)
            if only_keys and packet.is_keyframe:
                keys[packet.pts] = count
            if packet.is_keyframe or not only_keys:
                yield from decoded(packet)
            count += only_keys and not packet.is_discard
        yield from decoded(None)
        self._end = max(self._end, own_latest)
        whole = (self._container.duration or 0) / av.time_base
        missing = self._stated - own_latest if self._stated else whole - latest
        self._is_cut_short |= missing > _SLACK_SECONDS + self._end / max(1, count)
