"""Runs a handler on a clip's chosen frames, a batch at a time."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from PIL.Image import Image

from servekit.runtime import memory
from servekit.runtime.clock import Clock
from servekit.runtime.errors import CorruptImage, RequestError, TooLarge, attempt
from servekit.runtime.file_reply import DOCUMENT_KEY, FileReply
from servekit.runtime.frames.merging import Frame
from servekit.runtime.handlers.base import Handler, Job
from servekit.runtime.handlers.extending import takes_keys
from servekit.runtime.handlers.options import common_option
from servekit.runtime.media.animations import Animation, Pages, with_several_frames
from servekit.runtime.media.clips import Clip, Shot, Unread
from servekit.runtime.media.pictures import Picture
from servekit.runtime.media.previews import FRAME_SIDE, preview_of
from servekit.runtime.media.video import PROCESS_BYTES, Video, is_video
from servekit.runtime.record import Limits
from servekit.runtime.types import Json

_USUAL_VIDEO_BYTES = 160 * memory.MIB  # enough for 1080p, so that most are opened only once
_UNLIMITED = {"seconds": float("inf"), "frames": 2**62}

Opener = Callable[[Clock], Clip]


def opener_for(handler: Handler, job: Job) -> Opener | None:
    """How to open the job's file as a clip, or None if the handler should read it by itself."""
    data, limits = job.data, _limits(handler, job)
    if isinstance(data, Path) or (isinstance(data, bytes) and is_video(data)):
        return partial(_open_video, data, limits)
    if not isinstance(data, bytes) or common_option(job.options, "frames") == "first":
        return None
    if handler._reads_pages and data.startswith((b"II", b"MM")):
        return None
    if (header := with_several_frames(data, limits)) is None:
        return None
    if header.format in ("TIFF", "HEIF"):
        return lambda _: Pages(data, limits)
    return partial(Animation, data, limits)


def _open_video(source: bytes | Path, limits: Limits, clock: Clock) -> Video:
    memory.require(PROCESS_BYTES, wanted=_USUAL_VIDEO_BYTES, is_long=True)
    return Video(source, limits, clock)


def _limits(handler: Handler, job: Job) -> Limits:
    """Only `batch` gives a path, and it takes videos of any length."""
    limits = handler._record.limits
    return limits.model_copy(update=_UNLIMITED) if isinstance(job.data, Path) else limits


class ClipReading:
    def __init__(self, handler: Handler, job: Job, opener: Opener, clock: Clock) -> None:
        self._handler, self._job, self._opener, self._clock = handler, job, opener, clock
        self._mode = common_option(job.options, "frames")
        self._interval = common_option(job.options, "frame_interval")
        self._most = 1 if self._mode == "first" else _limits(handler, job).frames
        self._frames: list[Frame] = []
        self._previews: list[str] = []

    def run(self) -> Generator[None, None, Any]:
        """Yields wherever other requests may run, and returns the result or the error."""
        with self._clock.stage("decode"):
            clip = attempt(self._opener, self._clock)
        if isinstance(clip, RequestError):
            return clip
        with closing(clip):
            self._clip, self._shots = clip, clip.shots(self._mode, self._interval)
            self._waiting: list[Shot] = []
            has_more = attempt(self._reserve)
            while has_more is True:
                has_more = attempt(self._advance)
                yield
        with self._clock.stage("postprocess"):
            return has_more or attempt(self._finish)

    def _reserve(self) -> bool:
        held, self._frame_bytes = (
            self._clip.decoder_bytes,
            4 * self._clip.size[0] * self._clip.size[1],
        )
        batch_size = self._handler._record.batch_size
        least = held + 2 * self._frame_bytes
        memory.require(least, wanted=least + 2 * batch_size * self._frame_bytes, is_long=True)
        affordable = (
            (memory.spare() - held) / max(1, self._frame_bytes) / 2
        )  # half is for the model
        self._batch_size = int(max(1, min(batch_size, affordable)))
        return True

    def _advance(self) -> bool:
        """Decode a little, and run a batch once it is full. Returns False at the clip's end."""
        held = self._clip.decoder_bytes + len(self._waiting) * self._frame_bytes
        with memory.holding(held), self._clock.stage("decode"):
            taken = list(islice(self._shots, 1))
        has_more = bool(taken)
        if shot := next(iter(taken), None):
            if len(self._frames) + len(self._waiting) < self._most:
                self._waiting.append(shot)
                has_more = self._mode != "first"
            else:
                reason = f"the model's limits.frames is {self._most}"
                self._clip.unread.append(Unread(reason, shot.seconds, None, shot.number))
                self._clip.end, has_more = shot.seconds, False
        if len(self._waiting) >= self._batch_size or (self._waiting and not has_more):
            shots, self._waiting = self._waiting, []
            with memory.holding(self._clip.decoder_bytes + len(shots) * self._frame_bytes):
                self._read(shots)
        return has_more

    def _read(self, shots: list[Shot]) -> None:
        jobs = [replace(self._job, data=b"", picture=Picture(each.image)) for each in shots]
        answer = self._handler._answer if self._mode == "first" else self._handler._answer_frames
        for shot, result in zip(shots, answer(jobs, self._clock), strict=True):
            if isinstance(result, RequestError):
                raise result
            seconds = None if shot.seconds is None else round(shot.seconds, 3)
            self._frames.append(Frame(shot.number, seconds, result))
            if side := common_option(self._job.options, "previews"):
                self._previews.append(preview_of(shot.image, min(side, FRAME_SIDE)))

    def _finish(self) -> Any:
        frames = self._frames
        if not frames:
            raise CorruptImage("No frame of the file can be decoded. Send the whole file.")
        if self._mode == "first":
            return frames[0].result
        ends = [*(each.seconds for each in frames[1:]), self._clip.end]
        for frame, end in zip(frames, ends, strict=True):
            if frame.seconds is not None:
                frame.duration = max(0, (end or 0) - frame.seconds)
        merged = self._handler._merge(frames, self._job.options, self._pictures_again)
        warnings = list(map(_as_warning, self._clip.unread))
        if not takes_keys(merged, self._job.options):
            if warnings:  # such a reply has no place for them
                raise TooLarge(warnings[0]["message"])
            return merged
        merged = merged | {"frames": [self._entry(each) for each in frames]}
        if self._previews:
            merged["previews"] = self._previews
        if warnings:
            own = merged.get("warnings")
            merged["warnings"] = [*(own if isinstance(own, list) else ()), *warnings]
        if warnings and (file := FileReply.within(merged)):
            parts = filter(None, [file.warning, warnings[0]["message"]])
            merged[DOCUMENT_KEY] = replace(file, warning="; ".join(parts))
        return merged

    def _entry(self, frame: Frame) -> Json:
        if self._handler._reads_pages:  # the results are in the reply's pages
            return frame.place
        own = frame.result if isinstance(frame.result, dict) else {"result": frame.result}
        return frame.place | own | frame.place

    def _pictures_again(self) -> Iterator[Image]:
        """Decode the frames that were read once more, since they were not kept."""
        with closing(self._opener(self._clock)) as clip:
            shots = filter(None, clip.shots(self._mode, self._interval))
            yield from (each.image for each in islice(shots, len(self._frames)))


def _as_warning(unread: Unread) -> Json:
    first, last = (
        None if e is None else round(e, 3) for e in (unread.from_seconds, unread.to_seconds)
    )
    start = f"frame {unread.from_frame}" if first is None else f"{first:g} s"
    end = "the end" if last is None else f"{last:g} s"
    return {
        "type": "UnreadFrames",
        "message": f"Frames from {start} to {end} were not read, because {unread.reason}.",
        "from_frame": unread.from_frame,
        "from_seconds": first,
        "to_seconds": last,
    }
