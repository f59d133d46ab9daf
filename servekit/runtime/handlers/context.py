"""The per-image context of an ImageHandler, and the rule for which hooks receive it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ImageContext:
    """Facts about one image, for a `preprocess` or `postprocess` with a `context` parameter."""

    original_size: tuple[int, int]
    """The width and height as a viewer shows them: after EXIF rotation, and never reduced."""
    decode_scale: float
    """The size of the image that `preprocess` gets, over the original size. It is 1, unless the
    handler's `min_side` let a large image be decoded at 1/2, 1/4 or 1/8."""
    state: dict[str, Any] = field(default_factory=dict)
    """Values that `preprocess` stores for `postprocess`, such as a letterbox's padding."""


class Hook:
    """A handler's method, given the context if it has a `context` parameter with no default."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        found = inspect.signature(method).parameters.get("context")
        self.takes_context = bool(
            found and found.default is found.empty and found.kind is not found.VAR_POSITIONAL
        )
        self._by_keyword = bool(found and found.kind is found.KEYWORD_ONLY)

    def __call__(self, context: ImageContext, *arguments: object) -> Any:
        if not self.takes_context:
            return self._method(*arguments)
        if self._by_keyword:
            return self._method(*arguments, context=context)
        return self._method(*arguments, context)
