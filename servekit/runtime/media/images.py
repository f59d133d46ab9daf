"""The one place where uploaded bytes become an upright RGB image."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from servekit.runtime.errors import (
    BadRequest,
    CorruptImage,
    RequestError,
    TooLarge,
    UnsupportedImage,
)
from servekit.runtime.media import colour, progressive, webp
from servekit.runtime.media.tiles import Canvas, Tiles, tiles_of
from servekit.runtime.messages import quote

# An embedded thumbnail may show something other than its image, so it never stands in for it.
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

# Pillow reads dozens of other formats, rarely used and less tested. One of them runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"hevc", b"mif1", b"msf1")

# Encoders write about ten scans. Each is a pass over the whole image that nothing can interrupt.
_MAX_JPEG_SCANS = 500

# From this size on, a second copy of the pixels costs more than fresh memory from the kernel does.
_CANVAS_PIXELS = 2**24

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class Decoded(NamedTuple):
    image: Image.Image
    original_size: tuple[int, int]  # upright, and not reduced
    scale: float


def has_image_signature(data: bytes) -> bool:
    return (
        data.startswith(_SIGNATURES)
        or (data[:4] == b"RIFF" and data[8:12] == b"WEBP")
        or (data[:2] == b"BM" and data[6:10] == bytes(4))
        or (data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS)
    )


def open_image(data: bytes, megapixels: float, accepted: str = FORMAT_NAMES) -> ImageFile.ImageFile:
    """Read only the image's header, and refuse an unknown format or too many pixels."""
    if not data:
        raise BadRequest("The image is empty. Send a file's bytes, as `curl -T cat.jpg URL` does.")
    # Pillow's own limit is global to the process: only ever raise it, and apply ours below.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, int(megapixels * 1e6))
    try:
        with decoder_errors(megapixels):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
    except CorruptImage:
        if has_image_signature(data):
            raise
        raise UnsupportedImage(
            f"Got {len(data):,} bytes starting with {quote(data[:16])}, which is not an image "
            f"that this model reads. Send {accepted}."
        ) from None
    check_pixels(image.size, megapixels)
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        raise TooLarge(f"The JPEG has more than {_MAX_JPEG_SCANS} scans. Save it again.")
    return image


def check_pixels(size: tuple[int, int], megapixels: float) -> None:
    width, height = size
    if width * height > megapixels * 1e6:
        raise TooLarge(
            f"The image is {width} x {height}, or {width * height / 1e6:.1f} megapixels, and the "
            f"limit is {megapixels:g}. Scale it down, or raise the model's limits.megapixels."
        )


def decode(
    image: ImageFile.ImageFile,
    megapixels: float,
    min_side: int | None = None,
    keep_contrast: bool = False,
) -> Image.Image:
    """Decode the current frame as a viewer shows it. `image` can't be used afterwards.

    With `min_side`, a JPEG comes at 1/2, 1/4 or 1/8 of its size where both sides stay that long.
    """
    with decoder_errors(megapixels):
        _reduce(image, min_side)
        _rescale_colour_key(image)
        pixels, canvas = _load(image)
        orientation = orientation_of(image)
        if pixels.mode == "RGB" and colour.is_plain(pixels) and orientation not in _TO_UPRIGHT:
            return pixels
        convert = colour.rgb_converter(pixels, _sample_bits(image), keep_contrast)
        tiles = canvas.drain() if canvas else tiles_of(pixels)
        rgb = _upright(((box, convert(tile)) for box, tile in tiles), pixels.size, orientation)
        image.close()
        return rgb


def decode_reduced(image: ImageFile.ImageFile, megapixels: float, min_side: int | None) -> Decoded:
    """Decode as `decode` does, and also return the size that a viewer shows and the reduction."""
    width, height = image.size
    with decoder_errors(megapixels):
        scale = _reduce(image, min_side)
    is_sideways = scale < 1 and orientation_of(image) in SIDEWAYS
    rgb = decode(image, megapixels)
    if scale == 1:  # some decoders rotate the image themselves, so only the result's size is sure
        return Decoded(rgb, rgb.size, 1.0)
    return Decoded(rgb, (height, width) if is_sideways else (width, height), scale)


def _reduce(image: ImageFile.ImageFile, min_side: int | None) -> float:
    """Ask a JPEG's decoder for the smallest scale that keeps `min_side`, and return that scale."""
    if not (min_side and image.format in ("JPEG", "MPO")):
        return 1.0
    width = image.width
    draft = image.draft(None, (min_side, min_side))
    scale = draft[1][2] / width if draft else 1.0  # the draft's box is exact, and its size rounded
    is_progressive = image.format == "JPEG" and image.info.get("progressive")
    if scale == 1 / 8 and is_progressive and isinstance(image.fp, io.BytesIO):
        image.fp = io.BytesIO(progressive.for_one_eighth(image.fp.getvalue()))
    return scale


def _load(image: ImageFile.ImageFile) -> tuple[Image.Image, Canvas | None]:
    """Decode the pixels as they are stored. A large image also gets a canvas that holds them."""
    is_large = image.width * image.height >= _CANVAS_PIXELS
    if is_large and image.format == "WEBP" and isinstance(image.fp, io.BytesIO):
        pixels = Image.new(image.mode, image.size, None)  # its own memory is never touched
        if webp.decode_into(held := Canvas(pixels), image.fp.getvalue()):
            return pixels, held
    canvas = Canvas(image) if is_large and image.format in ("PNG", "JPEG", "MPO") else None
    image.load()
    return image, canvas


def _upright(tiles: Tiles, size: tuple[int, int], orientation: int) -> Image.Image:
    """Join the RGB tiles of an image that is stored at `size`, in an EXIF orientation."""
    width, height = size
    turn, is_sideways = _TO_UPRIGHT.get(orientation), orientation in SIDEWAYS
    rgb = Image.new("RGB", (height, width) if is_sideways else size, None)
    for (left, top, right, bottom), tile in tiles:
        x = width - right if orientation in (2, 3, 7, 8) else left
        y = height - bottom if orientation in (3, 4, 6, 7) else top
        rgb.paste(tile if turn is None else tile.transpose(turn), (y, x) if is_sideways else (x, y))
    return rgb


@contextmanager
def decoder_errors(megapixels: float) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise TooLarge(
            f"The image is far past the limit of {megapixels:g} megapixels. Scale it down, or "
            "raise the model's limits.megapixels."
        ) from None
    except Exception as error:  # decoders raise a dozen unrelated types on damaged input
        unreadable = isinstance(error, UnidentifiedImageError)
        detail = "its header can't be read" if unreadable else str(error).strip()[:200]
        raise CorruptImage(
            f"The image is truncated or damaged ({detail}). Send the whole file, or save it again."
        ) from None


def orientation_of(image: Image.Image) -> int:
    # Damaged metadata is common, and viewers show such a photo as it is stored.
    with suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _sample_bits(image: Image.Image) -> int:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(np.max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, 16)))
    return 16


def _rescale_colour_key(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour as stored."""
    key = image.info.get("transparency")
    if image.format != "PNG" or key is None or not image.tile:
        return
    stored_as = image.tile[0].args
    if stored_as in ("L;2", "L;4"):
        image.info["transparency"] = key * {"L;2": 85, "L;4": 17}[str(stored_as)]
    elif stored_as == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
