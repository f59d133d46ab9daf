"""What a handler imports. This package ships inside every archive."""

from PIL.Image import Image

from servekit.runtime.document_handler import DocumentHandler, DocumentOptions
from servekit.runtime.errors import (
    BadRequest,
    CorruptImage,
    HandlerError,
    RequestError,
    TooLarge,
    UnsupportedImage,
)
from servekit.runtime.file_handler import output
from servekit.runtime.fitting import center_crop
from servekit.runtime.image_handler import ImageHandler
from servekit.runtime.metrics import Counter, Gauge, Histogram
from servekit.runtime.network import Network
from servekit.runtime.options import BaseOptions
from servekit.runtime.tensor_handler import TensorHandler
from servekit.runtime.types import NDArray

__all__ = [
    "BadRequest",
    "BaseOptions",
    "CorruptImage",
    "Counter",
    "DocumentHandler",
    "DocumentOptions",
    "Gauge",
    "HandlerError",
    "Histogram",
    "Image",
    "ImageHandler",
    "NDArray",
    "Network",
    "RequestError",
    "TensorHandler",
    "TooLarge",
    "UnsupportedImage",
    "center_crop",
    "output",
]
