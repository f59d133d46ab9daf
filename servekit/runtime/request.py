"""The request forms (raw body, form, JSON) reduced to files and options."""

import base64
import json
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from servekit.runtime.errors import BadRequest, RequestError, TooLarge, attempt
from servekit.runtime.images import has_image_signature
from servekit.runtime.pdf import is_pdf
from servekit.runtime.record import Limits
from servekit.runtime.wording import quote

FILE_FIELDS = ("body", "data", "file", "image", "images")
_IMAGE_KEY = re.compile(rb'"images?"\s*:')
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_HOW_TO_SEND = (
    'Send a file as the body (curl -T cat.jpg), in a form (-F data=@cat.jpg), or as {"image": '
    '"<base64>"}.'
)


class Part(NamedTuple):
    """A body, a form field or a query parameter, as TorchServe hands it over."""

    name: str
    value: bytes
    content_type: str = ""


@dataclass
class Request:
    files: list[bytes | RequestError] = field(default_factory=list)
    options: dict[str, object] = field(default_factory=dict)
    wants_list: bool = False


def parse_request(
    parts: Sequence[Part], headers: Mapping[str, str], option_names: Collection[str], limits: Limits
) -> Request:
    """`headers` has lower-case names. The body outranks the query, which outranks headers."""
    check_size(sum(len(part.value) for part in parts), limits)
    content_type = headers.get("content-type", "").lower()
    request = Request(options=header_options(headers, option_names))
    encoded: list[object] = []
    for part in parts:
        if part.name in option_names:
            request.options[part.name] = part.value.decode(errors="replace")
        elif part.name == "body" and _is_json(part.value, content_type):
            encoded += _read_json(part.value, request)
        elif part.name in FILE_FIELDS or part.content_type or is_file(part.value):
            request.wants_list |= part.name == "images"
            if part.value.startswith(b"data:"):
                encoded.append(part.value.decode(errors="replace"))
            else:
                request.files.append(part.value)
        elif part.name != "model_name":  # how /invocations names the model
            request.options[part.name] = part.value.decode(errors="replace")

    count = len(request.files) + len(encoded)
    check_count(count, limits)
    if count == 0 and not request.wants_list:
        check_not_a_form(headers)
        raise BadRequest(f"The request has no image. {_HOW_TO_SEND}")
    request.files += [attempt(from_base64, text) for text in encoded]
    request.wants_list |= count > 1
    return request


def header_options(headers: Mapping[str, str], names: Collection[str]) -> dict[str, object]:
    as_headers = {name: "x-" + name.lower().replace("_", "-") for name in names}
    return {name: headers[header] for name, header in as_headers.items() if header in headers}


def v2_body(parts: Sequence[Part], is_sure: bool) -> bytes | None:
    """The body, if this is a request of the v2 protocol. Over gRPC it has a name such as `data`."""
    body = next((part.value for part in parts if part.name in FILE_FIELDS), b"")
    if is_sure:
        return body
    if not (_is_json(body, "") and (b'"inputs"' in body or b'"outputs"' in body)):
        return None
    if not _IMAGE_KEY.search(body):  # which spares most a second parse
        return body
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return body
    return None if isinstance(fields, dict) and fields.keys() & {"image", "images"} else body


def decompress(parts: Sequence[Part], headers: Mapping[str, str], limits: Limits) -> Sequence[Part]:
    if headers.get("content-encoding", "").strip().lower() not in ("gzip", "deflate"):
        return parts
    return [p._replace(value=_inflate(p.value, limits)) if p.name == "body" else p for p in parts]


def _inflate(body: bytes, limits: Limits) -> bytes:
    inflater, most = zlib.decompressobj(_GZIP_OR_ZLIB), int(limits.request_mib * 2**20)
    try:
        plain = inflater.decompress(body, most + 1)
    except zlib.error:
        plain = b""
    check_size(len(plain), limits)
    if not inflater.eof:
        raise BadRequest("The body is not whole gzip or deflate data, as Content-Encoding says.")
    return plain


def check_not_a_form(headers: Mapping[str, str]) -> None:
    """For a request that came with no body."""
    if "x-www-form-urlencoded" in headers.get("content-type", "").lower():
        raise BadRequest(
            "The body was labelled as a web form, as curl -d and --data-binary do by default, "
            "so its bytes were lost. Use curl -T or --json, or set a Content-Type header."
        )


def check_count(images: int, limits: Limits) -> None:
    if images > limits.images:
        raise TooLarge(
            f"The request has {images} images, and the limit is {limits.images}. Split it, or "
            "raise the model's limits.images."
        )


def check_size(size: int, limits: Limits) -> None:
    if size > limits.request_mib * 2**20:
        raise TooLarge(
            f"The request holds {size:,} bytes, and the limit is {limits.request_mib:g} MiB. Send "
            "smaller or fewer files, or raise the model's limits.request_mib."
        )


def is_file(value: bytes) -> bool:
    return has_image_signature(value) or is_pdf(value)


def _is_json(body: bytes, content_type: str) -> bool:
    if not body or is_file(body):
        return False
    start = body[:256].decode(json.detect_encoding(body), errors="ignore").lstrip()
    return start.startswith(("{", "[")) or "json" in content_type


def _read_json(body: bytes, request: Request) -> list[object]:
    """Put the body's options into `request`, and return its images, still in base64."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}. {_HOW_TO_SEND}") from None
    if not isinstance(fields, dict):
        raise BadRequest(f"The JSON body must be an object, not {quote(fields)}. {_HOW_TO_SEND}")
    if ("image" in fields) == ("images" in fields):
        raise BadRequest(
            'The JSON body needs one of the keys "image" (a base64 string) and "images" (a list '
            f"of them), and it has {quote(list(fields))}."
        )
    request.wants_list |= "images" in fields
    images = fields.pop("images") if "images" in fields else [fields.pop("image")]
    if not isinstance(images, list):
        raise BadRequest(f'"images" must be a list of base64 strings, not {quote(images)}.')
    request.options.update(fields)
    return images


def from_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise BadRequest(f"An image in JSON must be a base64 string, not {quote(text)}.")
    if "://" in text[:12]:
        raise BadRequest("The server fetches no URLs. Send the image itself, in base64.")
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    try:
        # Line breaks, the URL-safe alphabet and missing padding are all common in the wild.
        digits = text.encode("ascii").translate(_URL_SAFE_TO_STANDARD, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise BadRequest(
            f"The image is not valid base64 (it starts {quote(text[:24])}). Encode the file's "
            "bytes, or send a data URI."
        ) from None
