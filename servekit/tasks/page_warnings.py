"""Which pages a document's reply holds, and the warnings about their reading."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from servekit.runtime.errors import RequestError
from servekit.runtime.handlers.document import DocumentOptions
from servekit.runtime.handlers.options import parse_options
from servekit.runtime.media.documents import PageRange


class PageWarning(NamedTuple):
    position: int | None  # among the reply's pages, from 0. None is for the whole file.
    type: str
    message: str
    number: int | None = None  # of its page in the file, if the reply says

    def describe(self, file: object, options: Mapping[str, object]) -> str:
        """The line to print. `options` are the request's, merged over the YAML's defaults."""
        page = ""
        if self.position is not None:
            page = f", page {self.number or page_number(self.position, options)}"
        return f"{file}{page}: {self.type}: {self.message}"


def warnings_in(reply: Any) -> list[PageWarning]:
    """The warnings of a reply's frames and pages. A reply of any other shape has none."""
    fields = reply if isinstance(reply, dict) else {}
    unread = [
        PageWarning(None, each["type"], each["message"])
        for each in page_warnings(fields)
        if each.get("type") == "UnreadFrames"
    ]
    if isinstance(steps := fields.get("steps"), dict):  # a pipeline's
        return unread + [
            each._replace(type=f"step {name}: {each.type}")
            for name, own in steps.items()
            for result in (own if isinstance(own, list) else [own])
            for each in warnings_in(result)
        ]
    pages = fields.get("pages")
    return unread + [
        PageWarning(
            position,
            str(each.get("type", "Warning")),
            str(each.get("message", "")),
            page.get("number"),
        )
        for position, page in enumerate(pages if isinstance(pages, list) else ())
        for each in page_warnings(page)
    ]


def page_warnings(page: Any) -> list[dict[str, Any]]:
    found = page.get("warnings") if isinstance(page, dict) else None
    if not isinstance(found, list):
        return []
    return [each if isinstance(each, dict) else {"message": each} for each in found]


def chosen_pages(options: Mapping[str, object]) -> list[PageRange] | None:
    return parse_options(DocumentOptions, {"pages": options.get("pages")}).pages


def page_number(position: int, options: Mapping[str, object]) -> int:
    """The number in the file of a page that has no `number`, as a user's handler may give it."""
    try:
        ranges = chosen_pages(options) or [(1, None)]
    except RequestError:  # a handler whose own option has that name
        return position + 1
    numbers: set[int] = set()
    for first, last in ranges:
        numbers.update(range(first, (last or first + position) + 1)[: position + 1])
    return sorted(numbers)[position] if position < len(numbers) else position + 1
