"""The one place where uploaded bytes become an upright RGB image."""

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from servekit.runtime.errors import (
    BadRequest,
    CorruptImage,
    RequestError,
    TooLarge,
    UnsupportedImage,
)
from servekit.runtime.media import colour, colour_spaces, jpeg_scans, webp
from servekit.runtime.media.code_points import code_points_of, read_code_points
from servekit.runtime.media.resampling import Reduction
from servekit.runtime.media.tiles import Canvas, Tiles, tiles_of
from servekit.runtime.messages import quote

# An embedded thumbnail may show something other than its image, so it never stands in for it.
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

# Pillow reads dozens of other formats, rarely used and less tested. One of them runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, MP4, MOV, WebM or MKV"
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"hevc", b"mif1", b"msf1")

# Encoders write about ten scans. Each is a pass over the whole image that nothing can interrupt.
_MAX_JPEG_SCANS = 500

# A reduced decode averages whole blocks, which blurs and aliases more than a resizing filter does.
# By divisor, how many times `min_side` must be left for scores to hold: docs/performance.md.
_MARGINS = {8: 4, 4: 4, 2: 3.2}
_MADE_UP_GREY = {128, (128, 128, 128), (127, 127, 127, 127)}  # by libjpeg, in L, RGB and CMYK

# From this size on, a second copy of the pixels costs more than fresh memory from the kernel does.
CANVAS_PIXELS = 2**24

TO_UPRIGHT = {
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
    read_code_points(image, data)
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
) -> Decoded:
    """Decode the current frame as a viewer shows it. `image` can't be used afterwards.

    With `min_side`, a JPEG or an image with a colour profile comes at 1/2, 1/4 or 1/8 of its size,
    where both sides stay well over that length.
    """
    stored_size = image.size
    with decoder_errors(megapixels):
        _rescale_colour_key(image)
        _keep_byte_order(image)
        if image.format in ("JPEG", "MPO") and isinstance(image.fp, io.BytesIO):
            pixels, canvas, scale = _load_jpeg(image, image.fp.getvalue(), min_side)
        else:
            (pixels, canvas), scale = _load(image), 1.0
        orientation, convert = orientation_of(image), colour.rgb_converter(pixels, keep_contrast)
        is_costly = convert and pixels.mode == "RGB" and not pixels.has_transparency_data
        if is_costly and scale == 1 and (divisor := divisor_for(pixels.size, min_side)) > 1:
            stored_size, scale, canvas = pixels.size, 1 / divisor, None
            with closing(pixels):
                pixels = pixels.reduce(divisor)
        if convert is None and orientation not in TO_UPRIGHT:
            rgb = pixels
        elif convert is None and canvas is None:
            rgb = pixels.transpose(TO_UPRIGHT[orientation])
            rgb.info = {}  # or a handler that reads the orientation would turn it again
            pixels.close()
        else:
            tiles = canvas.drain() if canvas else tiles_of(pixels)
            converted = ((box, convert(tile) if convert else tile) for box, tile in tiles)
            rgb = _upright(converted, pixels.size, orientation)
            pixels.close()
    if scale == 1:  # some decoders rotate the image themselves, so only the result's size is sure
        return Decoded(rgb, rgb.size, 1.0)
    width, height = stored_size
    size = (height, width) if orientation in SIDEWAYS else stored_size
    # The last column and row are only partly in the picture, and turning it may put them first.
    left = rgb.width - size[0] * scale if orientation in (2, 3, 6, 7) else 0
    top = rgb.height - size[1] * scale if orientation in (3, 4, 7, 8) else 0
    Reduction(rgb.size, size, scale, (left, top)).attach_to(rgb)
    return Decoded(rgb, size, scale)


def as_shown(frame: Image.Image) -> Image.Image:
    """Turn an animation's composed frame into upright RGB."""
    convert = colour.rgb_converter(frame)
    tiles = ((box, convert(tile) if convert else tile) for box, tile in tiles_of(frame))
    return _upright(tiles, frame.size, orientation_of(frame))


def _load_jpeg(
    image: ImageFile.ImageFile, data: bytes, min_side: int | None
) -> tuple[Image.Image, Canvas | None, float]:
    """Decode a JPEG that has every pixel, with or without its end marker, and return the scale."""
    scale = _reduce(image, data, min_side)
    try:
        pixels, canvas = _load(image)
    except OSError:
        if (whole := jpeg_scans.with_end_marker(data)) is None:
            raise
        image = Image.open(io.BytesIO(whole), formats=["JPEG"])
        _reduce(image, whole, min_side)
        return *_load(image), scale
    last_row = {pixels.getpixel((x, pixels.height - 1)) for x in (0, pixels.width - 1)}
    if last_row <= _MADE_UP_GREY and jpeg_scans.is_cut_short(data):
        raise ValueError("its data ends before its last rows")
    return pixels, canvas, scale


def divisor_for(size: tuple[int, int], min_side: int | None) -> int:
    spare = min(size) / min_side if min_side else 0
    return next((each for each, margin in _MARGINS.items() if spare >= each * margin), 1)


def _reduce(image: ImageFile.ImageFile, data: bytes, min_side: int | None) -> float:
    """Ask a JPEG's decoder for the smallest scale that suits `min_side`, and return that scale."""
    side = min(image.size) // (divisor := divisor_for(image.size, min_side))
    scale = 1 / divisor if divisor > 1 and image.draft(None, (side, side)) else 1.0
    if scale == 1 / 8 and image.format == "JPEG" and image.info.get("progressive"):
        image.fp = io.BytesIO(jpeg_scans.for_one_eighth(data))
    image.decodermaxblock = len(data)  # libjpeg takes a slower route near the end of each block
    return scale


def _load(image: ImageFile.ImageFile) -> tuple[Image.Image, Canvas | None]:
    """Decode the pixels as they are stored. A large image also gets a canvas that holds them."""
    is_large = image.width * image.height >= CANVAS_PIXELS
    if image.format == "HEIF" and (hdr := _load_hdr(image)):
        return hdr, None
    if is_large and image.format == "WEBP" and isinstance(image.fp, io.BytesIO):
        pixels = Image.new(image.mode, image.size, None)  # its own memory is never touched
        if webp.decode_into(held := Canvas(pixels), image.fp.getvalue()):
            return pixels, held
    canvas = Canvas(image) if is_large and image.format in ("PNG", "JPEG", "MPO") else None
    image.load()
    return image, canvas


def _load_hdr(image: ImageFile.ImageFile) -> Image.Image | None:
    """Convert an HDR HEIC from all its bits. libheif's cut to 8 bits would tint it green."""
    points = code_points_of(image)
    if not (points and colour_spaces.is_hdr(points) and image.mode == "RGB" and image.fp):
        return None
    image.fp.seek(0)
    samples = np.asarray(pillow_heif.open_heif(image.fp, convert_hdr_to_8bit=False)[image.tell()])
    return colour_spaces.in_tiles(points, samples)


def _upright(tiles: Tiles, size: tuple[int, int], orientation: int) -> Image.Image:
    """Join the RGB tiles of an image that is stored at `size`, in an EXIF orientation."""
    width, height = size
    turn, is_sideways = TO_UPRIGHT.get(orientation), orientation in SIDEWAYS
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


def _keep_byte_order(image: ImageFile.ImageFile) -> None:
    """libtiff gives samples in this machine's byte order, and Pillow would swap these again."""
    native = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
    for index, tile in enumerate(image.tile):
        if tile.codec_name == "libtiff" and isinstance(tile.args, tuple):
            stored_as, *others = tile.args
            image.tile[index] = tile._replace(args=(native.get(stored_as, stored_as), *others))
