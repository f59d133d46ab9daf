"""Parses a raw body, a form, or JSON with files (including KServe v1) into a Request."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from servekit.runtime.errors import BadRequest, TooLarge, attempt
from servekit.runtime.json_limits import check_values, count_values
from servekit.runtime.protocols.base64_files import as_text, from_base64, is_encoded_file, is_file
from servekit.runtime.protocols.json_bodies import FILE_FIELDS, HOW_TO_SEND, read_json_body
from servekit.runtime.protocols.replies import FileEncoder, ListEncoder, V1Encoder
from servekit.runtime.record import Limits
from servekit.runtime.request import Request

MODEL_FIELD = "model_name"  # /invocations names the model in this parameter


class Part(NamedTuple):
    """A body, a form field or a query parameter, as TorchServe hands it over."""

    name: str
    value: bytes
    content_type: str = ""


def parse_request(
    parts: Sequence[Part], headers: Mapping[str, str], option_names: Collection[str], limits: Limits
) -> Request:
    """`headers` has lower-case names. Options in the body override the query's, then headers'."""
    check_size(sum(len(part.value) for part in parts), limits)
    content_type = headers.get("content-type", "").lower()
    options = header_options(headers, option_names)
    has_one_file_field = sum(part.name in FILE_FIELDS for part in parts) == 1
    files: list[object] = []  # in the order sent; all but bytes are still in base64
    wants_list = is_v1 = False
    json_values = 0
    for part in parts:
        if part.name in option_names and not is_file(part.value):
            options[part.name] = part.value.decode(errors="replace")
        elif _is_json_body(part, content_type, has_one_file_field):
            json_values += count_values(part.value)
            check_values(json_values, "The JSON")
            body = read_json_body(part.value, option_names)
            files += body.files
            options |= body.options
            wants_list |= body.wants_list
            is_v1 |= body.is_v1
        elif (file := _file_in(part, content_type)) is not None:
            files.append(file)
            wants_list |= part.name == "images"
        elif part.name != MODEL_FIELD:
            options[part.name] = part.value.decode(errors="replace")

    check_count(len(files), limits)
    if not files and not wants_list:
        check_not_a_form(headers)
        raise BadRequest(f"The request has no image. {HOW_TO_SEND}")
    decoded = [f if isinstance(f, bytes) else attempt(from_base64, f) for f in files]
    if is_v1:
        return Request(decoded, options, V1Encoder())
    if wants_list or len(files) > 1:
        return Request(decoded, options, ListEncoder())
    if headers.get("accept") == "application/json":
        return Request(decoded, options)
    return Request(decoded, options, FileEncoder())


def header_options(headers: Mapping[str, str], names: Collection[str]) -> dict[str, object]:
    as_headers = {name: "x-" + name.lower().replace("_", "-") for name in names}
    return {name: headers[header] for name, header in as_headers.items() if header in headers}


def check_not_a_form(headers: Mapping[str, str]) -> None:
    """Explain an empty body if TorchServe dropped it by parsing it as a web form."""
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


def _file_in(part: Part, content_type: str) -> bytes | str | None:
    """Return the part's file, as bytes or in base64, or None if the part is an option."""
    if is_file(part.value):
        return part.value
    if is_encoded_file(part.value):
        text = as_text(part.value)
        # curl -d sends base64's plus signs unescaped, and a web form reads those as spaces.
        return text.replace(" ", "+") if "x-www-form-urlencoded" in content_type else text
    return part.value if part.name in FILE_FIELDS or part.content_type else None


def _is_json_body(part: Part, content_type: str, is_alone: bool) -> bool:
    """gRPC has no body, so its clients send their JSON under a name such as `data`."""
    if part.name == "body":
        return is_json(part.value, content_type)
    return is_alone and part.name in FILE_FIELDS and is_json(part.value)


def is_json(body: bytes, content_type: str = "") -> bool:
    if not body or is_file(body) or is_encoded_file(body):
        return False
    start = as_text(body[:256]).lstrip()
    is_quoted_file = start.startswith('"') and is_encoded_file(start[1:].encode())
    return start.startswith(("{", "[")) or is_quoted_file or "json" in content_type
