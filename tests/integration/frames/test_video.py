"""Decoding video, checked against FFmpeg's program."""

import os
import random
import signal
import socket
import struct

import numpy as np
import psutil
import pytest

from servekit.common.samples import photo
from servekit.runtime.clock import Clock
from servekit.runtime.errors import CorruptImage, OutOfTime, TooLarge, UnsupportedImage
from servekit.runtime.media.video import Video
from servekit.runtime.record import Limits
from tests.clips import colours, ffmpeg, read, video

PHOTO = photo("coffee").resize((300, 200))
PAN = [PHOTO.crop((3 * n, n, 3 * n + 162, n + 98)) for n in range(30)]
X265 = ["-c:v", "libx265", "-x265-params", "log-level=0"]


def shown_by_ffmpeg(path, size, filters="null"):
    raw = ffmpeg(
        "-i", path, "-vf", filters, "-vsync", 0, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"
    )
    return np.frombuffer(raw, np.uint8).reshape(-1, size[1], size[0], 3)


def difference(shots, reference):
    return np.abs(np.stack([np.asarray(each.image, int) for each in shots]) - reference).mean()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("a.mp4", []),
        ("a.mov", X265),
        ("a.mkv", [*X265, "-pix_fmt", "yuv420p10le"]),
        ("a.webm", ["-c:v", "libvpx"]),
        ("b.webm", ["-c:v", "libvpx-vp9", "-pix_fmt", "yuv444p"]),
        ("b.mkv", ["-c:v", "libaom-av1", "-cpu-used", 8, "-usage", "realtime"]),
        ("full.mp4", ["-vf", "scale=out_range=pc", "-color_range", "pc"]),
        ("full.webm", ["-vf", "scale=out_range=pc", "-color_range", "pc"]),
        ("709.mp4", ["-vf", "scale=out_color_matrix=bt709", "-colorspace", "bt709"]),
        ("grey.mkv", [*X265, "-pix_fmt", "gray"]),
        ("rgb.mkv", ["-c:v", "libx264rgb", "-pix_fmt", "rgb24"]),
        ("pieces.mp4", ["-movflags", "frag_keyframe+empty_moov", "-g", 10]),
        ("live.webm", ["-c:v", "libvpx", "-live", 1]),
    ],
)
def test_every_frame_is_the_one_that_ffmpeg_decodes(tmp_path, name, arguments):
    clip, shots = read(data := video(tmp_path / name, PAN, *arguments))
    assert difference(shots, shown_by_ffmpeg(tmp_path / name, PAN[0].size)) < 1.5
    assert [each.seconds for each in shots] == pytest.approx(np.arange(30) / 25)
    assert (clip.end, clip.unread) == (pytest.approx(1.2, abs=0.05), [])
    assert read(data, "auto")[1][0].number == 0


@pytest.mark.parametrize(
    "corner",
    [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (0, 1, 1, 0), (0, -1, -1, 0)],
)
def test_a_phones_rotation_and_mirroring_are_applied(tmp_path, corner):
    data = bytearray(video(path := tmp_path / "a.mp4", PAN[:3]))
    struct.pack_into(">2i4x2i", data, data.index(b"tkhd") + 44, *(n << 16 for n in corner))
    path.write_bytes(data)
    _, shots = read(bytes(data))
    assert shots[0].image.size == ((162, 98) if corner[0] else (98, 162))
    assert difference(shots, shown_by_ffmpeg(path, shots[0].image.size)) < 3


def test_wide_pixels_are_made_square(tmp_path):
    _, shots = read(video(path := tmp_path / "a.mp4", PAN[:3], "-vf", "setsar=2"))
    assert difference(shots, shown_by_ffmpeg(path, (324, 98), "scale=324:98")) < 2


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_shows_the_colours_that_went_in(tmp_path, transfer):
    # zscale's HLG takes a display of `npl` nits, and its PQ takes white for that many.
    to_linear = "format=gbrp,zscale=tin=iec61966-2-1:pin=709:min=gbr:rin=pc:p=709:m=gbr:t=linear"
    to_linear += ",format=gbrpf32le"
    dim = "" if transfer == "smpte2084" else ",exposure=-2.3"
    to_hdr = f"zscale=t={transfer}:p=2020:m=2020_ncl:r=tv:npl={1000 if dim else 203}"
    tags = ["-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc"]
    arguments = ["-vf", f"{to_linear}{dim},{to_hdr}", "-pix_fmt", "yuv444p10le", "-crf", 4, *X265]
    _, shots = read(video(path := tmp_path / "a.mp4", PAN[:2], *arguments, *tags))
    assert difference(shots, np.stack(PAN[:2])) < 8
    assert difference(shots, shown_by_ffmpeg(path, PAN[0].size)) > 15  # which ignores HDR


def test_times_come_from_the_timestamps_and_key_frames_keep_their_numbers(tmp_path):
    uneven = ["-vf", "setpts=N*N/25/TB", "-vsync", "vfr", "-g", 4, "-sc_threshold", 0]
    data = video(tmp_path / "a.mp4", PAN[:10], *uneven)
    clip, shots = read(data)
    assert [each.seconds for each in shots] == pytest.approx([n * n / 25 for n in range(10)])
    assert clip.unread == []
    keys = read(data, "key")[1]
    assert [(e.number, e.image) for e in keys] == [(n, shots[n].image) for n in (0, 4, 8)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_file_that_ends_early_says_where_and_a_longer_sound_track_does_not(tmp_path, name):
    video(silent := tmp_path / "silent.mp4", PAN * 4, "-g", 5, "-crf", 5)
    sound = ["-f", "lavfi", "-i", "sine=d=7", "-c:v", "copy", "-movflags", "faststart"]
    ffmpeg("-i", silent, *sound, tmp_path / name)
    data = (tmp_path / name).read_bytes()
    assert read(data)[0].unread == []
    clip, shots = read(data[: len(data) // 2])
    assert clip.unread[-1].reason == "the file ends early"
    assert 1 < shots[-1].seconds <= clip.unread[-1].from_seconds < shots[-1].seconds + 0.25 < 4


def test_what_is_past_a_limit_or_no_video_is_refused_from_its_header(tmp_path):
    for name, arguments in {"a.mp4": [], "live.webm": ["-c:v", "libvpx", "-live", 1]}.items():
        data = video(tmp_path / name, PAN, *arguments)
        with pytest.raises(TooLarge, match=r"lasts 1\.2 s or more.*limits.seconds"):
            Video(data, Limits(seconds=1), Clock())
    large = video(tmp_path / "large.mp4", colours(("red", 1), size=(2000, 1000)))
    with pytest.raises(TooLarge, match="2000 x 1000"):
        Video(large, Limits(megapixels=0.1), Clock())
    with pytest.raises(UnsupportedImage, match="is in mpeg4"):
        read(video(tmp_path / "old.mp4", PAN, "-c:v", "mpeg4"))
    ffmpeg("-f", "lavfi", "-i", "sine=d=1", sound := tmp_path / "sound.mp4")
    with pytest.raises(UnsupportedImage, match="has no picture"):
        read(sound.read_bytes())


def test_a_playlist_opens_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n".encode()
        for start in (b"", b"\0\0\0\x08free", b"\x1a\x45\xdf\xa3"):
            with pytest.raises((CorruptImage, UnsupportedImage)):
                Video(start + playlist, Limits(), Clock())
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGSEGV, CorruptImage), (signal.SIGSTOP, OutOfTime)]
)
def test_a_decoder_that_crashes_or_hangs_fails_only_its_file(tmp_path, number, error):
    clip = Video(video(tmp_path / "a.mp4", PAN), Limits(), Clock(6))
    (decoder,) = [e for e in psutil.Process().children() if "video_process" in e.cmdline()]
    os.kill(decoder.pid, number)
    with pytest.raises(error, match="ncode it again"):
        list(clip.shots("all", 1))
    assert not decoder.is_running()


def test_damage_anywhere_gives_frames_or_a_clear_error(tmp_path):
    rng = random.Random(0)
    for name in ("a.mp4", "a.webm") * 6:
        data = bytearray(
            (tmp_path / name).read_bytes()
            if (tmp_path / name).exists()
            else video(tmp_path / name, PAN)
        )
        for _ in range(rng.choice([3, 30])):
            data[rng.randrange(12, len(data))] = rng.randrange(256)
        try:
            clip, shots = read(bytes(data), "auto")
            assert shots or clip.unread or not clip.end
        except (CorruptImage, UnsupportedImage, TooLarge) as error:
            assert "crashed" not in str(error)
