import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from servekit.runtime import BadRequest, RequestError, TooLarge, UnsupportedImage, center_crop
from servekit.runtime.errors import CorruptImage
from servekit.runtime.media import fitting, images, tiles, webp
from servekit.runtime.record import Preprocess
from tests.support import encoded, plain

GRADIENT = Image.merge(
    "RGB",
    [Image.linear_gradient("L"), Image.linear_gradient("L").rotate(90), Image.new("L", (256, 256))],
).resize((64, 48))
FILES = {name: encoded(GRADIENT, name) for name in images.FORMATS}


def decode(data, min_side=None, megapixels=120):
    return images.decode(images.open_image(data, megapixels), megapixels, min_side).image


def difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


def png(width, height, depth=8, colour_type=0, rows=b"", transparent=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    key = chunk(b"tRNS", transparent) if transparent else b""
    pixels = chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + key + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_picture(name):
    assert difference(decode(FILES[name]), GRADIENT) < 6


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(name, orientation):
    stored = GRADIENT.copy()
    exif = stored.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    shown = ImageOps.exif_transpose(stored)
    assert difference(decode(encoded(GRADIENT, name, exif=exif.tobytes())), shown) < 6


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("I;16", (4, 4), 32896), "PNG", (128, 128, 128)),
        (Image.new("I;16", (4, 4), 32896), "TIFF", (128, 128, 128)),
        (Image.new("F", (4, 4), 0.5), "TIFF", (128, 128, 128)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (Image.new("1", (4, 4), 1), "TIFF", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (0, 0, 255)).convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_pixel_modes(image, name, expected):
    assert decode(encoded(image, name)).getpixel((1, 1)) == expected


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (4, 0, b"\x50", b"\0\5"),
        (16, 0, b"\1\2\0\0", b"\1\2"),
        (16, 2, b"\1\2" * 3 + bytes(6), b"\1\2" * 3),
    ],
)
def test_a_transparent_colour_is_white_at_any_depth(depth, colour_type, row, key):
    image = decode(png(2, 1, depth, colour_type, b"\0" + row, key))
    assert [image.getpixel((x, 0)) for x in (0, 1)] == [(255, 255, 255), (0, 0, 0)]


@pytest.mark.parametrize("name", ["GIF", "WEBP", "PNG", "TIFF", "AVIF"])
def test_an_animation_gives_its_first_frame(name):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert difference(decode(encoded(red, name, save_all=True, append_images=[blue])), red) < 3


def stored_forms():
    rgba = GRADIENT.copy()
    rgba.putalpha(GRADIENT.getchannel("G"))
    inset = Image.new("RGBA", rgba.size)
    inset.paste(rgba.crop((0, 0, 20, 20)), (12, 10))
    yield from (encoded(rgba.convert(mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA"))
    yield encoded(GRADIENT.convert("P"), transparency=0)
    yield encoded(Image.fromarray(np.asarray(rgba, np.uint16)[..., 0] * 257))
    yield from (encoded(GRADIENT.convert(mode), "JPEG") for mode in ("L", "CMYK"))
    for lossless in (False, True):
        for image in (GRADIENT, rgba, inset):
            yield encoded(image, "WEBP", lossless=lossless)
            yield encoded(
                image, "WEBP", lossless=lossless, save_all=True, append_images=[rgba.rotate(9)]
            )
    for orientation in range(2, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        yield from (encoded(GRADIENT, name, exif=exif) for name in ("PNG", "JPEG", "WEBP"))


@pytest.mark.parametrize("tile_pixels", [50, 500])
def test_a_large_images_route_gives_the_same_pixels(monkeypatch, tile_pixels):
    expected = {data: decode(data) for data in stored_forms()}
    outcomes, decode_into = [], webp.decode_into
    monkeypatch.setattr(
        webp, "decode_into", lambda *a: outcomes.append(decode_into(*a)) or outcomes[-1]
    )
    monkeypatch.setattr(images, "CANVAS_PIXELS", 0)
    monkeypatch.setattr(tiles, "_TILE_PIXELS", tile_pixels)
    for data, image in expected.items():
        np.testing.assert_array_equal(large := decode(data), image)
        large.putpixel((0, 0), (1, 2, 3))  # a handler may draw on its image
        assert large.getpixel((0, 0)) == (1, 2, 3)
    assert set(outcomes) == {True}
    with pytest.raises(CorruptImage):
        decode(FILES["PNG"][:-100])


@pytest.mark.parametrize(
    ("height", "decoded"), [(150, 150), (160, 80), (399, 200), (400, 100), (800, 100)]
)
def test_a_large_jpeg_is_decoded_small_but_with_a_margin(height, decoded):
    assert decode(plain("red", (1000, height), "JPEG"), min_side=25).height == decoded


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resize", [18, "stretch"])
def test_a_reduced_decode_is_cropped_where_the_full_one_is(orientation, resize):
    rows, columns = np.indices((361, 505))  # so the last of 46 x 64 pixels are 1/8 in the picture
    waves = 128 + 60 * np.sin(rows / 25) + 60 * np.sin(columns / 25)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = encoded(Image.fromarray(waves.astype(np.uint8)), "JPEG", exif=exif, quality=98)
    recipe = Preprocess(
        height=16, width=16, resize=resize, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1)
    )
    reduced, full = decode(data, 11), decode(data)
    assert sorted(reduced.size) == [46, 64]
    assert difference(fitting.fit(reduced, recipe), fitting.fit(full, recipe)) < 0.7
    assert difference(center_crop(reduced, 16), center_crop(full, 16)) < 0.7
    part = reduced.crop((0, 0, 30, 40))  # a handler's own crop is a whole picture
    assert difference(center_crop(part, 8), center_crop(Image.fromarray(np.array(part)), 8)) == 0


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (b"", BadRequest, "empty"),
        (b"<html>404</html>", UnsupportedImage, "<html>"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", UnsupportedImage, "Send JPEG"),
        (FILES["JPEG"][:-200], CorruptImage, "truncated"),
        (FILES["PNG"][:20], CorruptImage, "truncated"),
        # These have no pixels to decode, so only their headers can have been read.
        (png(11_000, 11_000), TooLarge, "11000 x 11000"),
        (png(2**30, 2**30), TooLarge, "120 megapixels"),
    ],
    ids=range(7),
)
def test_refusals_name_the_cause(data, error, words):
    with pytest.raises(error, match=words):
        decode(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=400)
@given(st.sampled_from(sorted(FILES)), st.data())
def test_a_damaged_file_is_an_image_or_a_refusal(name, data):
    damaged = bytearray(FILES[name])
    position = st.integers(0, len(damaged) - 1)
    for at, byte in data.draw(st.lists(st.tuples(position, st.integers(0, 255)), max_size=6)):
        damaged[at] = byte
    end = data.draw(st.none() | position)
    try:
        assert decode(bytes(damaged[:end]), megapixels=4).mode == "RGB"
    except RequestError as error:
        assert 400 <= error.status < 500
