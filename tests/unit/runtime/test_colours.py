"""The same picture decodes to the same pixels, in whatever colour space or depth it is saved."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw

from servekit.offline.predicting import _as_file
from servekit.runtime.handlers.device_decoding import suits_device
from servekit.runtime.media import images
from servekit.runtime.media.code_points import read_code_points
from tests.support import encoded
from tests.unit.runtime.test_images import decode, difference

ROWS, COLUMNS = np.indices((96, 128)) / 128
SRGB = np.stack([0.1 + 0.8 * COLUMNS, 0.9 - ROWS, 0.2 + 0.3 * (ROWS + COLUMNS)], axis=-1)
PICTURE = np.rint(255 * SRGB)
GREY = np.rint(255 * (ROWS + COLUMNS) / (ROWS + COLUMNS).max()).astype(np.uint8)
LIGHT = ((SRGB + 0.055) / 1.055) ** 2.4
# The XYZ of red, green and blue under D50, as each space's standard or profile gives them.
COLORANTS = {
    "srgb": [[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]],
    "p3": [[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]],
    "adobe": [[0.6097, 0.3111, 0.0195], [0.2053, 0.6257, 0.0609], [0.1492, 0.0632, 0.7446]],
    "prophoto": [[0.7977, 0.2880, 0], [0.1352, 0.7119, 0], [0.0313, 0.0001, 0.8249]],
}
D50 = (0.9642, 1, 0.8249)
TO_BT_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]


def fixed(values):
    return b"".join(struct.pack(">i", round(65536 * each)) for each in values)


def icc(space, tags, kind=b"mntr", connection=b"XYZ "):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(D50)} | tags
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(">I4xI", start + len(body), 0x02100000) + kind + space + connection
    header += bytes(12) + b"acsp" + bytes(28) + fixed(D50)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def curve(gamma):
    return b"curv\0\0\0\0" + struct.pack(">IH", 1, round(256 * gamma))


def in_space(name, gamma):
    """The picture's pixels in another RGB space, and that space's profile."""
    light = LIGHT @ np.array(COLORANTS["srgb"]) @ np.linalg.inv(COLORANTS[name])
    tags = {}
    for channel, xyz in zip((b"r", b"g", b"b"), COLORANTS[name], strict=True):
        tags |= {channel + b"XYZ": b"XYZ \0\0\0\0" + fixed(xyz), channel + b"TRC": curve(gamma)}
    return Image.fromarray(np.rint(255 * light ** (1 / gamma)).astype(np.uint8)), icc(b"RGB ", tags)


def saved(image, name, **keys):
    return encoded(image, name, **keys, **({"quality": 98} if name != "TIFF" else {}))


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(("space", "gamma"), [("p3", 2.2), ("adobe", 2.2), ("prophoto", 1.8)])
def test_an_rgb_profile_is_applied(name, space, gamma):
    image, profile = in_space(space, gamma)
    data = saved(image, name, icc_profile=profile)
    assert difference(image, PICTURE) > 6
    assert difference(decode(data), PICTURE) < 2
    small = Image.fromarray(PICTURE.astype(np.uint8)).reduce(4)
    assert difference(decode(data, min_side=6), small) < 2
    assert difference(decode(_as_file(Image.open(io.BytesIO(data)), is_sent=False)), PICTURE) < 2


def test_a_profile_is_applied_under_transparency_and_to_a_palette():
    image, profile = in_space("prophoto", 1.8)
    assert difference(decode(encoded(image.quantize(), icc_profile=profile)), PICTURE) < 6
    image.putalpha(128)
    assert difference(decode(encoded(image, icc_profile=profile)), (PICTURE + 255) / 2) < 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_grey_profile_is_applied(dtype):
    linear = Image.fromarray(np.full((4, 4), 0.2159 * np.iinfo(dtype).max).astype(dtype))
    data = encoded(linear, icc_profile=icc(b"GRAY", {b"kTRC": curve(1)}))
    assert decode(data).getpixel((0, 0)) == (128, 128, 128)


def test_a_cmyk_profile_is_applied():
    """This press prints a neutral grey for any inks: L* is 100 on bare paper and 50 for cyan."""
    lightness = [255 - 127 * c if not k else 0 for c in (0, 1) for _ in range(4) for k in (0, 1)]
    grid = b"".join(bytes([each, 128, 128]) for each in lightness)
    ramp, identity = bytes(range(256)), fixed(np.eye(3).flat)
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + grid + ramp * 3
    profile = icc(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")
    data = encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    assert decode(data).getpixel((0, 0)) == pytest.approx((119, 119, 119), abs=2)


def test_an_srgb_or_unusable_profile_changes_nothing_and_only_others_avoid_the_gpu():
    image, wide = in_space("adobe", 2.2)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"no profile", wide[:200], icc(b"GRAY", {b"kTRC": curve(1)})):
        data = encoded(image, "JPEG", icc_profile=profile)
        header = images.open_image(data, 1)
        assert suits_device(header, data)
        assert images.decode(header, 1).image is header  # not even copied
    data = encoded(image, "JPEG", icc_profile=wide)
    assert not suits_device(images.open_image(data, 1), data)


@given(st.integers(0, 299), st.binary(min_size=1, max_size=4))
def test_a_damaged_profile_never_costs_the_image(place, junk):
    image, profile = in_space("p3", 2.2)
    damaged = profile[:place] + junk + profile[place + len(junk) :]
    assert decode(encoded(image, "JPEG", icc_profile=damaged)).size == image.size


def hdr_signal(transfer):
    """The picture in BT.2020, with its white at 203 nits, by BT.2100's encoding formulas."""
    nits = 203 * LIGHT @ np.transpose(TO_BT_2020)
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 * luminance[..., None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def with_code_points(name, signal, primaries, transfer):
    if name == "HEIF":
        samples, file = np.rint(65535 * signal).astype(np.uint16), io.BytesIO()
        heif = pillow_heif.from_bytes("RGB;16", signal.shape[1::-1], samples.tobytes())
        keys = {"color_primaries": primaries, "transfer_characteristics": transfer}
        heif.save(file, quality=98, save_nclx_profile=True, matrix_coefficients=9, **keys)
        return file.getvalue()
    data = saved(Image.fromarray(np.rint(255 * signal).astype(np.uint8)), name)
    if name == "AVIF":
        start = data.index(b"colrnclx") + 8
        return data[:start] + struct.pack(">HH", primaries, transfer) + data[start + 4 :]
    chunk = b"cICP" + bytes([primaries, transfer, 0, 1])
    return data[:33] + b"\0\0\0\4" + chunk + zlib.crc32(chunk).to_bytes(4) + data[33:]


@pytest.mark.parametrize(("name", "tolerance"), [("HEIF", 1.2), ("PNG", 1.5), ("AVIF", 5)])
@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_is_brought_to_srgb(name, tolerance, transfer):
    data = with_code_points(name, hdr_signal(transfer), 9, transfer)
    assert difference(decode(data), PICTURE) < tolerance


@pytest.mark.parametrize("name", ["HEIF", "PNG", "AVIF"])
def test_wide_primaries_are_applied_without_hdr(name):
    light = LIGHT @ np.array(COLORANTS["srgb"]) @ np.linalg.inv(COLORANTS["p3"])
    data = with_code_points(name, 1.055 * light ** (1 / 2.4) - 0.055, 12, 13)
    assert difference(decode(data), PICTURE) < 2.5


HDR_FILES = {name: with_code_points(name, SRGB, 9, 16) for name in ("AVIF", "PNG")}


@given(st.sampled_from(["AVIF", "PNG"]), st.integers(0, 300), st.binary(max_size=8))
def test_damaged_code_points_never_raise(name, place, junk):
    data = HDR_FILES[name]
    (image := Image.new("RGB", (1, 1))).format = name
    read_code_points(image, data[:place] + junk + data[place + len(junk) :])
    assert set(image.info) <= {"nclx_profile"}


@pytest.mark.parametrize(
    ("samples", "keys"),
    [
        (GREY.astype(np.int16) * 8 - 1024, {}),
        (GREY.astype(np.int16) * 4 + 100, {}),
        (GREY.astype(np.int16) * 8 - 1024, {"byteorder": ">"}),
        (GREY.astype(np.int32) * 16 - 1000, {}),
        (GREY / np.float32(100) - 2, {}),
        (GREY / np.float32(255), {"byteorder": ">"}),
        (~(GREY.astype(np.uint16) * 257), {"photometric": "miniswhite"}),
        (~(GREY.astype(np.uint16) * 257), {"photometric": "miniswhite", "byteorder": ">"}),
        (1 - GREY / np.float32(255), {"photometric": "miniswhite"}),
        (~GREY, {"photometric": "miniswhite"}),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_deep_tiff_shows_its_picture(samples, keys, compression):
    tifffile.imwrite(file := io.BytesIO(), samples, compression=compression, **keys)
    assert difference(decode(file.getvalue()).convert("L"), GREY) < 0.1


def drawing(*shapes):
    image = Image.new("RGBA", (100, 100))
    for box, fill, outline in shapes:
        ImageDraw.Draw(image).ellipse(box, fill, outline, width=3)
    return image


@pytest.mark.parametrize(
    ("image", "backdrop"),
    [
        (drawing(((10, 10, 90, 90), None, "white")), 0),
        (drawing(((10, 10, 90, 90), "white", None)).convert("LA"), 0),
        (drawing(((10, 10, 90, 90), (255, 255, 255, 90), None)), 0),
        (drawing(((10, 10, 90, 90), "white", None)).quantize(), 0),
        (drawing(((5, 5, 60, 60), "white", None), ((65, 65, 95, 95), "navy", None)), 128),
        (drawing(((10, 10, 90, 90), None, "black")), 255),
        (drawing(((10, 10, 90, 90), "yellow", None)), 255),
        (drawing(((10, 10, 90, 90), "white", "black")), 255),  # its outline shows it
        (drawing(((10, 10, 90, 90), "brown", "white")), 255),  # a cut-out with a pale fringe
    ],
    ids=range(9),
)
def test_the_backdrop_is_white_unless_that_hides_the_drawing(image, backdrop):
    decoded = decode(encoded(image))
    assert decoded.getpixel((0, 99)) == (backdrop,) * 3
    assert np.asarray(decoded).std() > 20
