"""What the runtime adds to a handler's result."""

from contextlib import closing
from typing import Any

from servekit.runtime import memory
from servekit.runtime.clock import Clock
from servekit.runtime.handlers.base import Handler, Job
from servekit.runtime.handlers.options import BaseOptions, common_option
from servekit.runtime.media import images
from servekit.runtime.media.documents import Document
from servekit.runtime.media.footprint import footprint_of
from servekit.runtime.media.previews import preview_of


def takes_keys(result: object, options: BaseOptions) -> bool:
    """A client of TorchServe's stock format would take a further key for a label."""
    return isinstance(result, dict) and getattr(options, "reply_format", None) != "stock"


def with_previews(handler: Handler, job: Job, result: Any, clock: Clock) -> Any:
    """Add a small copy of the image or of each page that was read, if the request asks."""
    side, limits = common_option(job.options, "previews"), handler._record.limits
    if not (side and takes_keys(result, job.options)):
        return result
    if not handler._reads_pages:
        memory.require(footprint_of(header := images.open_image(job.data, limits.megapixels)).peak)
        image = images.decode(header, limits.megapixels).image
        return result | {"previews": [preview_of(image, side)]}
    with closing(Document(job.data, limits, clock)) as document:
        indexes = document.select(getattr(job.options, "pages", None))
        return result | {"previews": [preview_of(document.page(n), side) for n in indexes]}
