"""What a handler imports. This package ships inside every archive."""

from PIL.Image import Image

from servekit.runtime.document_handler import DocumentHandler, DocumentOptions
from servekit.runtime.errors import BadRequest, RequestError, TooLarge, UnsupportedImage
from servekit.runtime.fitting import center_crop
from servekit.runtime.image_handler import ImageHandler
from servekit.runtime.network import Network
from servekit.runtime.options import BaseOptions
from servekit.runtime.types import NDArray

__all__ = [
    "BadRequest",
    "BaseOptions",
    "DocumentHandler",
    "DocumentOptions",
    "Image",
    "ImageHandler",
    "NDArray",
    "Network",
    "RequestError",
    "TooLarge",
    "UnsupportedImage",
    "center_crop",
]
