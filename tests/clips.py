"""Videos and animations for the tests. FFmpeg's program makes the videos."""

import io
import subprocess

import numpy as np
from PIL import Image

from servekit.runtime.clock import Clock
from servekit.runtime.media.animations import Animation
from servekit.runtime.media.video import Video, is_video
from servekit.runtime.record import Limits


def ffmpeg(*arguments, stdin=None):
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, input=stdin, check=True, stdout=subprocess.PIPE).stdout


def video(path, frames, *arguments, rate=25):
    """Encode PIL images or arrays, in H.264 unless the arguments say otherwise."""
    pixels = np.stack([np.asarray(each) for each in frames])
    size = f"{pixels.shape[2]}x{pixels.shape[1]}"
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", rate, "-i", "-"]
    ffmpeg(*source, "-pix_fmt", "yuv420p", *arguments, path, stdin=pixels.tobytes())
    return path.read_bytes()


def colours(*spans, size=(64, 48)):
    """Frames from pairs of a colour and a count."""
    return [Image.new("RGB", size, colour) for colour, count in spans for _ in range(count)]


def animation(frames, kind="GIF", **settings):
    frames[0].save(file := io.BytesIO(), kind, save_all=True, append_images=frames[1:], **settings)
    return file.getvalue()


def read(data, mode="all", interval=1, **limits):
    """The clip, and its chosen frames."""
    clip = (Video if is_video(data) else Animation)(data, Limits(**limits), Clock())
    try:
        return clip, list(filter(None, clip.shots(mode, interval)))
    finally:
        clip.close()
