"""Decodes files that are sent as text: in base64, or as data URIs."""

import base64
import json

from servekit.runtime.errors import BadRequest
from servekit.runtime.media.images import has_image_signature
from servekit.runtime.media.pdf import is_pdf
from servekit.runtime.media.video import is_video
from servekit.runtime.messages import quote

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_SIGNATURE_DIGITS = 16  # twelve bytes, which hold any format's signature


def is_file(value: bytes) -> bool:
    return has_image_signature(value) or is_pdf(value) or is_video(value)


def as_text(value: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, as json.loads does."""
    return value.decode(json.detect_encoding(value), errors="replace")


def is_encoded_file(value: bytes) -> bool:
    """Whether a body or a form field is a data URI, or a file in base64."""
    start = as_text(value[:256]).lstrip()
    if start[:5].lower() == "data:":
        return True
    try:
        # A space this early is a plus sign that a web form has replaced.
        return is_file(from_base64(start[:_SIGNATURE_DIGITS].replace(" ", "+")))
    except BadRequest:
        return False


def from_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise BadRequest(f"An image in JSON must be a base64 string, not {quote(text)}.")
    text = text.lstrip()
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
