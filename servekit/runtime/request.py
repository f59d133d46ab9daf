"""The one type that every wire protocol is parsed into, and that the pipeline runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from servekit.runtime.errors import RequestError
from servekit.runtime.protocols.replies import ReplyEncoder
from servekit.runtime.types import Tensors


@dataclass
class Request:
    # Files, or one set of tensors. An error stands for a file that could not be read.
    items: Sequence[bytes | Path | Tensors | RequestError] = ()  # `batch` gives a video as a path
    options: dict[str, object] = field(default_factory=dict)
    encoder: ReplyEncoder = field(default_factory=ReplyEncoder)  # of the client's protocol
    error: RequestError | None = None  # set if the whole request was refused as it was parsed
