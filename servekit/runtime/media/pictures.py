"""An image that several models look at, so that it is decoded and resized once for all."""

import io
from collections.abc import Callable, Hashable, Sequence

from PIL import Image
from PIL.ImageFile import ImageFile

from servekit.runtime.media import images
from servekit.runtime.types import NDArray


class Picture:
    """An image that is already decoded. Nobody may change its pixels."""

    def __init__(self, image: Image.Image) -> None:
        self.size = image.size
        self._decoded: images.Decoded | None = images.Decoded(image, image.size, 1.0)
        self._fitted: dict[Hashable, NDArray] = {}

    def decoded(self, min_side: int | None = None) -> images.Decoded:
        assert self._decoded
        return self._decoded

    def fitted(self, recipe: Hashable, fit: Callable[[], NDArray]) -> NDArray:
        if recipe not in self._fitted:
            self._fitted[recipe] = fit()
        return self._fitted[recipe]

    def crop(self, box: Sequence[float]) -> "Picture":
        """Cut a box, in the original's pixels, from the image at its full size."""
        return _Crop(self, box)


class _Crop(Picture):
    """It is cut when it is needed, since a hundred large boxes would not fit in memory."""

    def __init__(self, whole: Picture, box: Sequence[float]) -> None:
        self._whole, self._fitted = whole, {}
        width, height = whole.decoded().original_size
        left, top = (
            min(max(0, round(e)), n - 1) for e, n in zip(box, (width, height), strict=False)
        )
        right, bottom = min(width, round(box[2])), min(height, round(box[3]))
        self._box = left, top, max(left + 1, right), max(top + 1, bottom)
        self.size = self._box[2] - left, self._box[3] - top

    def decoded(self, min_side: int | None = None) -> images.Decoded:
        return images.Decoded(self._whole.decoded().image.crop(self._box), self.size, 1.0)


class Upload(Picture):
    """A file, decoded for `min_side` at first, and again only if a larger image is asked for."""

    def __init__(
        self, data: bytes, header: ImageFile, megapixels: float, min_side: int | None
    ) -> None:
        self.size, self._decoded, self._fitted = header.size, None, {}
        self._data, self._megapixels, self._min_side = data, megapixels, min_side
        self._header: ImageFile | None = header
        self._divisor = 0

    def decoded(self, min_side: int | None = None) -> images.Decoded:
        divisor = images.divisor_for(self.size, min_side)
        if self._decoded is None or (self._decoded.scale < 1 and divisor < self._divisor):
            if self._decoded is None and images.divisor_for(self.size, self._min_side) < divisor:
                min_side = self._min_side
            header = self._header or images.open_image(self._data, self._megapixels)
            self._header = self._decoded = None
            self._decoded = images.decode(header, self._megapixels, min_side)
            self._divisor = images.divisor_for(self.size, min_side)
        return self._decoded


def as_file(picture: Picture | None) -> bytes:
    """A crop's pixels in a file, for what reads only files."""
    file = io.BytesIO()
    if picture:
        picture.decoded().image.save(file, "BMP")
    return file.getvalue()
