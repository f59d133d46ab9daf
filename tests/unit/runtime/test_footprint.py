"""The memory that a header promises, against what decoding and fitting really take."""

import subprocess
import sys

import pytest
from PIL import Image, ImageCms

import servekit.runtime  # noqa: F401 (it registers HEIF)
from tests.support import encoded

MEASURE = """
import sys
from pathlib import Path
from servekit.common.memory import sizes_of
from servekit.runtime.allocator import keep_freed_memory
from servekit.runtime.media import fitting, footprint, images

keep_freed_memory()
Path("/proc/self/clear_refs").write_text("5")
header = images.open_image(sys.stdin.buffer.read(), 120)
bound, before = footprint.footprint_of(header, 256), sizes_of("self", "status")["VmRSS"]
fitting.center_crop(images.decode(header, 120, 256).image, 224)
print(sizes_of("self", "status")["VmHWM"] - before)
print(bound.with_work(1.25 * bound.size[0] * bound.size[1]))
"""
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SMALL, LARGE = (3000, 2000), (5000, 3500)


@pytest.mark.parametrize(
    ("mode", "size", "file_format", "settings"),
    [
        ("RGB", SMALL, "JPEG", {"exif": SIDEWAYS}),
        ("CMYK", SMALL, "JPEG", {"progressive": True, "subsampling": 0}),
        ("RGB", (20000, 900), "JPEG", {"exif": SIDEWAYS, "icc_profile": PROFILE}),
        ("RGBA", SMALL, "PNG", {"compress_level": 1}),
        ("RGBA", LARGE, "PNG", {"compress_level": 1, "exif": SIDEWAYS}),
        ("I;16", LARGE, "PNG", {"compress_level": 1}),
        ("P", LARGE, "PNG", {"compress_level": 1}),
        ("RGBA", (6_000_000, 1), "PNG", {"compress_level": 1}),
        ("RGB", (1, 3_000_000), "PNG", {"compress_level": 1}),
        ("RGBA", SMALL, "WEBP", {"lossless": True, "method": 0}),
        ("RGBA", LARGE, "WEBP", {"lossless": True, "method": 0}),
        ("P", SMALL, "GIF", {"transparency": 0}),
        ("F", SMALL, "TIFF", {"compression": "tiff_deflate", "strip_size": 2**30}),
        ("RGBA", SMALL, "AVIF", {"speed": 10, "subsampling": "4:4:4"}),
        ("RGBA", SMALL, "HEIF", {"enc_params": {"preset": "ultrafast"}}),
    ],
)
def test_decoding_stays_within_the_bound(mode, size, file_format, settings):
    image = Image.linear_gradient("L").resize(size, Image.Resampling.NEAREST).convert(mode)
    if mode == "RGBA":
        image.putalpha(200)
    data = encoded(image, file_format, **settings)
    peak, bound = map(
        float, subprocess.check_output([sys.executable, "-c", MEASURE], input=data).split()
    )
    assert peak < bound + 6 * 2**20  # the decoders' own code is paged in too
