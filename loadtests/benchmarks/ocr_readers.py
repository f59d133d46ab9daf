"""The readers that the OCR benchmarks compare."""

import io
from typing import Any

from PIL.Image import Image

from servekit.common.loaded_archive import LoadedArchive
from servekit.runtime.errors import RequestError


def encode(image: Image, file_format: str = "PNG", **settings: Any) -> bytes:
    image.save(buffer := io.BytesIO(), file_format, **settings)
    return buffer.getvalue()


def read_with_servekit(model: LoadedArchive, data: bytes, **options: object) -> Any:
    (reply,) = model.answer([data], **options)
    if isinstance(reply, RequestError):
        raise reply
    return reply


def load_rapidocr(threads: int) -> Any:
    from rapidocr import RapidOCR

    # RapidOCR keeps its defaults, but ONNX Runtime would count cores that we may not use.
    settings = {"EngineConfig.onnxruntime.intra_op_num_threads": threads}
    return RapidOCR(params=settings | {"Global.log_level": "error"})
