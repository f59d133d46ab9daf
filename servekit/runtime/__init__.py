"""The names that a handler imports. This package ships inside every archive."""

from PIL.Image import Image

from servekit.runtime.engines.network import Network
from servekit.runtime.errors import (
    BadRequest,
    CorruptImage,
    HandlerError,
    RequestError,
    TooLarge,
    UnsupportedImage,
)
from servekit.runtime.file_reply import FileReply
from servekit.runtime.frames.merging import Frame
from servekit.runtime.handlers.context import ImageContext
from servekit.runtime.handlers.document import DocumentHandler, DocumentOptions
from servekit.runtime.handlers.image import ImageHandler
from servekit.runtime.handlers.options import BaseOptions
from servekit.runtime.handlers.tensor import TensorHandler
from servekit.runtime.media.documents import Document
from servekit.runtime.media.fitting import center_crop
from servekit.runtime.media.text_layer import LayerWord, TextLayer
from servekit.runtime.protocols.v2.adapters import output
from servekit.runtime.steps.handler import PipelineHandler, PipelineOptions
from servekit.runtime.torchserve.metrics import Counter, Gauge, Histogram
from servekit.runtime.types import NDArray

__all__ = [
    "BadRequest",
    "BaseOptions",
    "CorruptImage",
    "Counter",
    "Document",
    "DocumentHandler",
    "DocumentOptions",
    "FileReply",
    "Frame",
    "Gauge",
    "HandlerError",
    "Histogram",
    "Image",
    "ImageContext",
    "ImageHandler",
    "LayerWord",
    "NDArray",
    "Network",
    "PipelineHandler",
    "PipelineOptions",
    "RequestError",
    "TensorHandler",
    "TextLayer",
    "TooLarge",
    "UnsupportedImage",
    "center_crop",
    "output",
]
